#pragma once

#include <cstdint>

#include "generated/moe_combine_backward.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::moe_combine_backward {

// The first three give grad_x, and the last the weights' gradient.
enum Stage : int32_t { kClear, kLink, kRows, kWeights };

struct Tiling {
  int64_t rows;  // Of x.
  int32_t routes;
  int32_t topk;
  Pieces pieces;
  DType weights;
  bool wide_indices;

  // For each row, a list of the routes that read it.
  Region<uint32_t> heads;  // [rows]
  Region<uint32_t> links;  // [routes]
};

}  // namespace tilemoe::ops::moe_combine_backward
