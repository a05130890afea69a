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

// Tiles that run at the same time should share A and B in L2. So they go expert by expert, and then
// row by row through a band of columns.
__device__ inline GradientTile gradient_tile(const WeightGradientTiling& tiling,
                                             WeightGradientConfig config, int index) {
  const int in_expert = tiling.expert_tiles.remainder(index);
  const int band = tiling.band_tiles.quotient(in_expert);
  const int in_band = tiling.band_tiles.remainder(in_expert);
  const Divisor width = band < tiling.whole_bands ? tiling.band_width : tiling.last_band_width;
  return {tiling.expert_tiles.quotient(index), width.quotient(in_band) * config.rows,
          (band * tiling.band_width.value + width.remainder(in_band)) * config.columns};
}

}  // namespace tilemoe::gemm
