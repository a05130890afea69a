#pragma once

#include <cstdint>

#include "generated/combine_by_expert.h"
#include "tiling/divisor.h"
#include "tiling/exchange/combine.h"

namespace tilemoe::ops::combine_by_expert {

struct Tiling {
  combine::Tiling by_rank;
  int32_t slots;     // Rows of packed_x, in all groups.
  Divisor capacity;  // Rows in one group of packed_x.
};

}  // namespace tilemoe::ops::combine_by_expert
