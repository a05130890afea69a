// The wave of a Hopper block that chooses its items, and has the copy engine fetch their weights.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::experts {

template <int32_t kKey>
class WeightProducer {
 public:
  __device__ WeightProducer(const KernelArgs& args, const GemmParams& params,
                            const Pipeline<kKey>& pipeline)
      : args_(args), params_(params), pipeline_(pipeline), aligned_(is_aligned(args, params)) {}

  __device__ void run() {
    const auto await_routes = [late = params_.prefetch != PdlPrefetch::kWeights] {
      if (late) grid::await_previous();
    };
    // The count of lone routes is known beforehand, so they wait only where the id is read.
    if (!args_.is_single_token()) await_routes();
    const TileScheduler items(args_, params_);
    PipelineState stage{pipeline_.stages()};
    int index = block::index();
    for (PipelineState set{Pipeline<kKey>::kSets};; set.advance()) {
      const WorkTile work =
          index < items.count() ? items.at(index, await_routes) : WorkTile{{.rows = kNoRows}};
      pipeline_.done(set.index).wait(set.phase ^ 1);
      if (wave::lane() == 0) pipeline_.work(set.index) = work;
      Pipeline<kKey>::leave(pipeline_.posted(set.index));

      const int rows = uniform(work.tile.rows);
      if (rows == kNoRows) break;
      const int k_blocks = uniform(rows > 0 ? params_.k_blocks : 0);
      const int early_k_blocks = greatest(k_blocks - pipeline_.stages(), 0);
      const int row = uniform(work.tile.expert * maps_.rows_per_expert() + work.column);
      pipeline_.mapped().wait(0);
      fetch(row, {0, early_k_blocks, 1}, stage);
      // The ticket travels during the last steps. Any sooner, items would start out of order.
      const int drawn = args_.listed() && wave::lane() == 0 ? args_.advance_tile_counter() : index;
      fetch(row, {early_k_blocks, k_blocks, 1}, stage);
      index = uniform(drawn) + block::count();
    }
    grid::await_previous();
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kBoxRows = TensorMaps<kKey>::kBoxRows;

  __device__ const GemmDesc& desc() const { return params_.desc; }

  // Rows past the last column are those of the next part or expert, or zeros. Nothing is kept of
  // them.
  __device__ void fetch(int row, Stride<int> k_blocks, PipelineState& stage) const {
    for (const int k_block : k_blocks) {
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      const hopper::Barrier full = pipeline_.full(stage.index);
      std::byte* to = Pipeline<kKey>::row(stage.index, kRows);
      if (hopper::elected()) {
        full.arrive_expecting(aligned_ ? 2 * kBoxRows * kKBlockBytes : 0);
        if (aligned_) {
          hopper::tma_load(to, first_map_, k_block * kKBlockBytes, row, full, evict_first_);
          hopper::tma_load(to + kBoxRows * kKBlockBytes, second_map_, k_block * kKBlockBytes,
                           row + to_second_, full, evict_first_);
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
  const TensorMaps<kKey> maps_{args_, params_, pipeline_};
  const std::byte* const first_map_ = uniform(maps_[0]);
  const std::byte* const second_map_ = uniform(maps_[maps_.count() - 1]);
  const bool evict_first_ = uniform(pipeline_.layout().evict_first ? 1 : 0) != 0;
  const int to_second_ = uniform(desc().gate == Gate::kNone     ? kBoxRows
                                 : desc().gate == Gate::kHalves ? desc().columns
                                                                : 0);
};

}  // namespace tilemoe::experts
