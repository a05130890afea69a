// The producer warp that chooses a block's work tiles, and loads their B by TMA.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class WeightProducer {
 public:
  __device__ WeightProducer(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                            const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(params),
        pipeline_(pipeline),
        aligned_(is_aligned(args, params)),
        maps_(args, params, tma),
        evict_first_(uniform(tma.evict_first ? 1 : 0) != 0) {}

  __device__ void run() {
    const auto await_routes = [late = params_.prefetch != PdlPrefetch::kWeights] {
      if (late) grid::await_previous();
    };
    // A single token's count of tiles is in the tiling, so it waits only where it reads an id.
    if (!args_.is_single_token()) await_routes();
    const TileScheduler scheduler(args_, params_);
    PipelineState stage{pipeline_.stages()};
    int index = block::index();
    for (PipelineState slot{kTileSlots};; slot.advance()) {
      const WorkTile work = index < scheduler.count() ? scheduler.at(index, await_routes)
                                                      : WorkTile{{.rows = kNoRows}};
      pipeline_.done(slot.index).wait(slot.phase ^ 1);
      if (wave::lane() == 0) pipeline_.work(slot.index) = work;
      pipeline_.arrive_as_warp(pipeline_.posted(slot.index));

      const int rows = uniform(work.tile.rows);
      if (rows == kNoRows) break;
      const int k_blocks = uniform(rows > 0 ? params_.k_blocks : 0);
      const int last_lap = greatest(k_blocks - pipeline_.stages(), 0);
      const int row = uniform(work.tile.expert * maps_.rows_per_expert() + work.column);
      pipeline_.mapped().wait(0);
      load(row, {0, last_lap, 1}, stage);
      // The atomic's latency hides behind the last k-blocks. Were the next tile drawn any sooner,
      // tiles would start out of order.
      const int drawn = args_.listed() && wave::lane() == 0 ? args_.advance_tile_counter() : index;
      load(row, {last_lap, k_blocks, 1}, stage);
      index = uniform(drawn) + block::count();
    }
    grid::await_previous();
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kBoxRows = TensorMaps<kKey>::kBoxRows;

  __device__ const GemmDesc& desc() const { return params_.desc; }

  // Two boxes a stage, the first from `row` of its tensor map. A box that reaches past column n - 1
  // gets the rows that follow in memory, or zeros. The epilogue drops their accumulators.
  __device__ void load(int row, Stride<int> k_blocks, PipelineState& stage) const {
    for (const int k_block : k_blocks) {
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      const hopper::Barrier full = pipeline_.full(stage.index);
      std::byte* to = Pipeline<kKey>::row(stage.index, kRows);
      if (hopper::elected()) {
        full.arrive_expecting(aligned_ ? 2 * kBoxRows * kKBlockBytes : 0);
        if (aligned_) {
          hopper::tma_load(to, first_map_, k_block * kKBlockBytes, row, full, evict_first_);
          hopper::tma_load(to + kBoxRows * kKBlockBytes, second_map_, k_block * kKBlockBytes,
                           row + to_second_box_, full, evict_first_);
        }
      }
      wave::sync();
      stage.advance();
    }
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool aligned_;
  const TensorMaps<kKey> maps_;
  const std::byte* const first_map_ = uniform(maps_[0]);
  const std::byte* const second_map_ = uniform(maps_[maps_.count() - 1]);
  const bool evict_first_;
  const int to_second_box_ = uniform(desc().gate == Gate::kNone     ? kBoxRows
                                     : desc().gate == Gate::kHalves ? desc().n
                                                                    : 0);
};

}  // namespace tilemoe::gemm
