#pragma once

#include <cstdint>

#include "generated/convert_dispatch_output.h"
#include "tiling/routing/sort.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::convert_dispatch_output {

// This comes after the sort's.
enum Stage : int32_t { kCopy = sorting::kStages };

inline constexpr int32_t kNoSlot = -1;

// In the launch that only copies, a lane holds this many words, so that a core has registers for
// this many threads.
inline constexpr int32_t kScatterDepth = kCopyDepth / 2;
inline constexpr int32_t kScatterResidents = 4 * streaming::kThreads;

// The sort's experts are bins, one for each local expert and source rank.
struct Tiling {
  sorting::Tiling sort;
  Pieces pieces;
  int32_t rows;        // Of x,
  int32_t rows_ahead;  // and how many go to L2 while the routes are sorted.
  int32_t itemsize;
  int32_t local_experts;
  int32_t ranks;
  Divisor max_tokens;

  Divisor bins_per_group;
  int32_t capacity;  // A group's slots,
  Divisor by_group;  // and the same as a divisor, which cannot be 0.
  int32_t slots;     // Of all groups.

  int32_t scales;  // Of a row.
  bool transpose_scales;
};

// dispatch_by_expert uses these two as well.
sorting::Problem sorting_problem(const Call& call);
Tiling tile_regrouping(const Call& call, const sorting::Tiling& sort, int32_t words_per_lane,
                       const Platform& platform);

}  // namespace tilemoe::ops::convert_dispatch_output
