#pragma once

#include <cstdint>

#include "generated/combine_by_expert.h"
#include "tiling/arena.h"

namespace tilemoe::ops::combine_by_expert {

// Of the launch before the halves, which counts the rows that this rank received.
struct Tiling {
  int32_t rank;
  int32_t rank_size;
  Region<int32_t> total;  // [1], in the workspace
};

}  // namespace tilemoe::ops::combine_by_expert
