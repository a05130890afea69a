#pragma once

#include <cstdint>

#include "generated/moe_combine_backward.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::moe_combine_backward {

// The first three give grad_x, and the last the weights' gradient.
enum Stage : int32_t { kClear, kCount, kRows, kWeights };

// The routes that read a row of x.
struct Readers {
  int32_t count;
  int32_t first;  // The one that was counted first. It matters only if it is alone.
};

struct Tiling {
  int64_t rows;  // Of x.
  int32_t routes;
  int32_t topk;
  Pieces pieces;
  DType weights;
  bool wide_indices;

  Region<Readers> readers;  // [rows]
};

}  // namespace tilemoe::ops::moe_combine_backward
