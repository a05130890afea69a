// Packed weights in the pipeline. A work tile's B rows are whole panels: with gates and ups in
// halves, the gates' and then the ups'. A stage has the same records of each, which are one run of
// bytes, and so need no tensor map. The last stage's run goes on through the panel's trailer, which
// brings the epilogue its factors at no further cost.
#pragma once

#include <array>

#include "op_kernel/gemm/sm90/cluster.h"

namespace tilemoe::gemm {

inline constexpr int kPanelPairs = kPanelRows / 2;

template <int32_t kKey>
class PanelLoader {
 public:
  __device__ PanelLoader(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                         const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(params),
        pipeline_(pipeline),
        evict_first_(uniform(tma.evict_first ? 1 : 0) != 0) {}

  using Panels = std::array<const std::byte*, Pipeline<kKey>::kBRows / kPanelRows>;

  // In place of those past column n - 1 it repeats the last, whose results the epilogue drops.
  __device__ Panels locate(const WorkTile& work, const Cluster<kKey>& /*cluster*/) const {
    const GemmDesc& desc = params_.desc;
    const bool halves = desc.gate == Gate::kHalves;
    const int spread = desc.gate == Gate::kInterleaved ? 2 : 1;
    const int last = uniform((desc.n - work.column) * spread / kPanelRows - 1);
    const std::byte* first = uniform(b().at(work.tile.expert, work.column * spread));
    Panels panels;
    TILEMOE_UNROLL
    for (int i = 0; i < kPanels; ++i) {
      const int ups = halves && i >= kPanels / 2 ? desc.n / kPanelRows : 0;
      panels[i] = first + int64_t{ups + least(halves ? i % (kPanels / 2) : i, last)} * panel_bytes_;
    }
    return panels;
  }

  __device__ void load(const Panels& panels, Stride<int> stages, Cluster<kKey>& /*cluster*/,
                       PipelineState& stage) const {
    const auto each_stage = [&](auto fill) {
      for (const int index : stages) {
        const int left = k_blocks_ - index * kDepth;
        const int bytes =
            left > kDepth ? kDepth * record_bytes_ : left * record_bytes_ + kTrailerBytes;
        const uint32_t offset = index * kDepth * record_bytes_;
        std::byte* to = pipeline_.panel(stage.index, 0);
        pipeline_.empty(stage.index).sleep(stage.phase ^ 1);
        fill(pipeline_.full(stage.index), to, offset, bytes);
        stage.advance();
      }
    };
    const auto in_bulk = [&](bool evict_first) {
      each_stage([&](hopper::Barrier full, std::byte* to, uint32_t offset, int bytes) {
        if (hopper::elected()) {
          full.arrive_expecting(kPanels * bytes);
          TILEMOE_UNROLL
          for (int i = 0; i < kPanels; ++i)
            hopper::bulk_load(to + i * pitch_, panels[i] + offset, bytes, full, evict_first);
        }
        wave::sync();
      });
    };
    if (aligned_) [[likely]]
      return evict_first_ ? in_bulk(true) : in_bulk(false);
    each_stage([&](hopper::Barrier full, std::byte* to, uint32_t offset, int bytes) {
      for (const int byte : wave::by_lane(bytes)) {
        TILEMOE_UNROLL
        for (int i = 0; i < kPanels; ++i) to[i * pitch_ + byte] = panels[i][offset + byte];
      }
      pipeline_.arrive_as_warp(full);
    });
  }

 private:
  static constexpr int kPanels = std::tuple_size_v<Panels>;
  static constexpr int kDepth = Pipeline<kKey>::kStageKBlocks;

  __device__ View b() const { return args_.view(params_.desc.b.values); }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool evict_first_;
  const bool aligned_ = uniform(reinterpret_cast<uintptr_t>(b().data) % sizeof(Word)) == 0;
  const int pitch_ = uniform(pipeline_.layout().panel_pitch);
  const int k_blocks_ = uniform(params_.k_blocks);
  const int record_bytes_ = uniform(pipeline_.record_bytes());
  const int panel_bytes_ = uniform(static_cast<int>(b().strides.inner) * kPanelRows);
};

}  // namespace tilemoe::gemm
