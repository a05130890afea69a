#pragma once

#include <cstdint>

#include "generated/convert_combine_input.h"
#include "tiling/divisor.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::convert_combine_input {

// One term of a row's weighted sum: a route that has a slot.
struct alignas(16) Term {
  int64_t offset;  // Where the route's row starts in packed_x, in elements.
  float weight;
};

struct Tiling {
  Pieces pieces;
  int64_t rows;  // Rows of y.
  int32_t topk;
  int32_t slots;
  Divisor capacity;    // The slots of a group.
  Region<Term> terms;  // [waves, topk], in shared memory
};

}  // namespace tilemoe::ops::convert_combine_input
