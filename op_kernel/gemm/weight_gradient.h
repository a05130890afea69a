// What the kernels of tiling/gemm/weight_gradient.h share: which tile of D has which number.
#pragma once

#include "op_kernel/gemm/args.h"
#include "tiling/gemm/weight_gradient.h"

namespace tilemoe::gemm {

struct GradientTile {
  int32_t expert;
  int32_t row;  // The first, of D.
  int32_t column;
};

__device__ inline int gradient_tiles(const WeightGradientTiling& tiling) {
  return tiling.schedule.experts * tiling.expert_tiles.value;
}

// Tiles go expert by expert, so those that run at the same time share their routes in L2.
__device__ inline GradientTile gradient_tile(const WeightGradientTiling& tiling,
                                             WeightGradientConfig config, int index) {
  const int within = tiling.expert_tiles.remainder(index);
  return {tiling.expert_tiles.quotient(index), tiling.column_tiles.quotient(within) * config.rows,
          tiling.column_tiles.remainder(within) * config.columns};
}

}  // namespace tilemoe::gemm
