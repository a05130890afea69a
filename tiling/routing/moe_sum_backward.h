#pragma once

#include <cstdint>

#include "generated/moe_sum_backward.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::moe_sum_backward {

struct Tiling {
  int64_t tokens;
  int32_t topk;
  int32_t itemsize;
  Pieces pieces;
};

}  // namespace tilemoe::ops::moe_sum_backward
