// The producer warp of the weight gradient's GEMM that loads B by TMA, if its rows are in order.
#pragma once

#include "op_kernel/gemm/sm90/gradient_pipeline.h"

namespace tilemoe::gemm {

class GradientBoxLoader : GradientPipeline {
 public:
  __device__ explicit GradientBoxLoader(const GradientPipeline& pipeline)
      : GradientPipeline(pipeline) {}

  __device__ void run() {
    write_map();
    PipelineState stage{kStages};
    for (GradientKBlocks now(*this); !now.done(); now.advance()) {
      empty(stage.index).wait(stage.phase ^ 1);
      load(now, stage.index);
      stage.advance();
    }
  }

 private:
  static constexpr int kBoxes = GradientStages::kBRows / hopper::kBoxSide;

  __device__ void write_map() const {
    RaggedRows::write_map(
        map_, staging() + kStagedBytes - kTensorMapBytes, 0, args_.view(desc().b).data,
        2 * desc().n,
        {args_.last_route().index + 1U, kKBlockRoutes, static_cast<uint64_t>(pitch_of_b())});
  }

  __device__ void load(const GradientKBlocks& k_block, int stage) const {
    const RowTile routes = k_block.routes();
    const int first = tiling_.paired ? block::index() % 2 * (kBoxes / 2) : 0;
    if (hopper::elected()) {
      full(stage).arrive_expecting(GradientStages::kBRows * kKBlockBytes);
      TILEMOE_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        if (tiling_.paired && box == kBoxes / 2) break;
        const int column = (first + box) * hopper::kBoxSide;
        std::byte* to = GradientStages::row(stage, GradientStages::kRows + column);
        const auto corner = RaggedRows::corner(2 * (k_block.tile().column + column), routes.first,
                                               routes.first + routes.rows);
        tiling_.paired ? hopper::tma_multicast(to, map_, corner.coordinates, full(stage))
                       : hopper::tma_load(to, map_, corner.coordinates, full(stage), false);
      }
    }
    wave::sync();
  }

  std::byte* const map_ = uniform(map(kMapOfB));
};

}  // namespace tilemoe::gemm
