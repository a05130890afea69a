#pragma once

#include <cstdint>

#include "generated/combine_by_expert.h"
#include "tiling/divisor.h"
#include "tiling/exchange/combine.h"

namespace tilemoe::ops::combine_by_expert {

struct Tiling {
  combine::Tiling by_rank;
  int32_t slots;     // The rows of packed_x,
  Divisor capacity;  // and of each of its groups.
};

}  // namespace tilemoe::ops::combine_by_expert
