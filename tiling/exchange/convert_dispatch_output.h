#pragma once

#include <cstdint>

#include "generated/convert_dispatch_output.h"
#include "tiling/routing/sort.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::convert_dispatch_output {

// The launch that copies the rows, numbered after the sort's stages.
enum Stage : int32_t { kCopy = sorting::kStages };

inline constexpr int32_t kNoSlot = -1;

// In the kCopy launch a lane holds kScatterDepth words, so that a core has registers for
// kScatterResidents threads.
inline constexpr int32_t kScatterDepth = kCopyDepth / 2;
inline constexpr int32_t kScatterResidents = 4 * streaming::kThreads;

// The sort's experts are bins, one for each local expert and source rank.
struct Tiling {
  sorting::Tiling sort;
  Pieces pieces;
  int32_t rows;        // Rows of x.
  int32_t rows_ahead;  // Rows of x that are prefetched into L2 during the sort.
  int32_t itemsize;
  int32_t local_experts;
  int32_t ranks;
  Divisor max_tokens;

  Divisor bins_per_group;
  int32_t capacity;  // Slots in one group.
  Divisor by_group;  // `capacity` as a divisor, which cannot be 0.
  int32_t slots;     // Slots in all groups.

  Divisor alignment;  // Of each expert's first slot.
  Divisor bins_per_expert;
  Region<int32_t> shared_gaps;  // [L] the slots left empty before each expert, if it is aligned

  int32_t scales;  // 32-bit words of scales in a row.
  bool transpose_scales;
};

}  // namespace tilemoe::ops::convert_dispatch_output
