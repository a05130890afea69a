// Packed weights in the pipeline. A work tile's B rows are whole panels: with gates and ups in
// halves, the gates' and then the ups'. A stage has the same records of each, which are one run of
// bytes, and so need no tensor map. The last stage's run goes on through the panel's trailer, which
// brings the epilogue its factors at no further cost.
#pragma once

#include "op_kernel/gemm/sm90/cluster.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class PanelLoader {
 public:
  __device__ PanelLoader(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                         const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(params),
        pipeline_(pipeline),
        evict_first_(uniform(tma.evict_first ? 1 : 0) != 0) {}

  // A tile's panels are two sets of neighbours. Those past column n - 1 are not loaded, and the
  // epilogue drops what the consumers make of the stale bytes in their place.
  struct Panels {
    const std::byte* first[2];
    int count[2];
  };

  __device__ Panels locate(const WorkTile& work, const Cluster<kKey>& /*cluster*/) const {
    const GemmDesc& desc = params_.desc;
    const bool halves = desc.gate == Gate::kHalves;
    const int spread = desc.gate == Gate::kInterleaved ? 2 : 1;
    const int left = (desc.n - work.column) * spread / kPanelRows;
    const View b = args_.view(desc.b.values);
    Panels panels;
    TILEMOE_UNROLL
    for (int set = 0; set < 2; ++set) {
      const int row = work.column * spread + set * (halves ? desc.n : kSet * kPanelRows);
      panels.first[set] = uniform(b.at(work.tile.expert, row));
      panels.count[set] = uniform(least(greatest(left - (halves ? 0 : set * kSet), 0), kSet));
    }
    return panels;
  }

  __device__ void load(const Panels& panels, Stride<int> stages, Cluster<kKey>& /*cluster*/,
                       PipelineState& stage) const {
    for (const int index : stages) {
      const int left = k_blocks_ - index * kDepth;
      const int bytes =
          left > kDepth ? kDepth * record_bytes_ : left * record_bytes_ + kTrailerBytes;
      const auto each_panel = [&](auto copy) {
        TILEMOE_UNROLL
        for (int panel = 0; panel < 2 * kSet; ++panel) {
          const int offset = panel % kSet * panel_bytes_ + index * kDepth * record_bytes_;
          if (panel % kSet < panels.count[panel / kSet])
            copy(pipeline_.panel(stage.index, panel), panels.first[panel / kSet] + offset);
        }
      };
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      const hopper::Barrier full = pipeline_.full(stage.index);
      if (!aligned_) [[unlikely]] {
        each_panel([&](std::byte* to, const std::byte* from) {
          for (const int i : wave::by_lane(bytes)) to[i] = from[i];
        });
        pipeline_.arrive_as_warp(full);
      } else if (hopper::elected()) {
        full.arrive_expecting((panels.count[0] + panels.count[1]) * bytes);
        const auto with_hint = [&](bool evict_first) {
          each_panel([&](std::byte* to, const std::byte* from) {
            hopper::bulk_load(to, from, bytes, full, evict_first);
          });
        };
        evict_first_ ? with_hint(true) : with_hint(false);
      }
      wave::sync();
      stage.advance();
    }
  }

 private:
  static constexpr int kSet = Pipeline<kKey>::kBRows / kPanelRows / 2;
  static constexpr int kDepth = Pipeline<kKey>::kStageKBlocks;

  __device__ View b() const { return args_.view(params_.desc.b.values); }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool evict_first_;
  const bool aligned_ = uniform(reinterpret_cast<uintptr_t>(b().data) % sizeof(Word)) == 0;
  const int k_blocks_ = uniform(params_.k_blocks);
  const int record_bytes_ = uniform(params_.desc.packing.record_bytes());
  const int panel_bytes_ = uniform(static_cast<int>(b().strides.inner) * kPanelRows);
};

// How the consumers share a stage's panels. A warpgroup has kM wgmmas of 64 B rows. In each, a lane
// has one pair of neighbouring B rows, by two of every eight routes: accumulator i is of the pair's
// row i / 2 % 2, and of route matrix::column(i).
template <int32_t kKey>
struct PackedLayout {
  static constexpr int kM = config_of(kKey).wave_tile.b_rows / matrix::kRows;
  static constexpr int kAccumulators = Pipeline<kKey>::kRows / 2;
  static constexpr int kRowStep = config_of(kKey).row_step();
  static constexpr int kPairs = Pipeline<kKey>::kBRows / 2;
  static constexpr int kPanelPairs = kPanelRows / 2;

  using Accumulators = float[kM][kAccumulators];
  using Factors = float[kM][2];

  // Four lanes share their B rows. This is their number in the block.
  __device__ static int quad() { return static_cast<int>(hopper::fresh_thread() / 4); }

  // Which of the stage's pairs the lane has. If gates and ups are in halves and it has only one,
  // the warp's lower half takes gates, and its upper half their ups.
  __device__ static int pair(Gate gate, int m) {
    const int own = quad();
    if (gate != Gate::kHalves) return own * kM + m;
    return kM == 2 ? m * kPairs / 2 + own : own / 4 % 2 * kPairs / 2 + own / 8 * 4 + own % 4;
  }

  // The first of the lane's columns in the work tile.
  __device__ static int column(Gate gate) {
    const int own = quad();
    if (gate == Gate::kNone) return 2 * kM * own;
    return gate == Gate::kHalves && kM == 1 ? own / 8 * 8 + own % 4 * 2 + own / 4 % 2 : kM * own;
  }
};

}  // namespace tilemoe::gemm
