#pragma once

#include <cstdint>

#include "generated/combine_by_expert.h"
#include "tiling/divisor.h"
#include "tiling/pieces.h"

namespace tilemoe::ops::combine_by_expert {

inline constexpr int32_t kThreads = 768;  // With more, the sum would spill registers.

// Of the launch before the combine, which sums each received row's routes.
struct Tiling {
  Pieces pieces;
  int32_t rank;
  int32_t rank_size;
  int32_t rows;  // The most that can have been received.
  int32_t topk;
  int32_t slots;     // The rows of packed_x.
  Divisor capacity;  // Those of one group.
  bool in_window;    // Otherwise the sums lie in the workspace.
  Region<std::byte> sums;
};

}  // namespace tilemoe::ops::combine_by_expert
