// The shapes of a multiplying block's tile.
#pragma once

#include <cstdint>

#include "tiling/vectors.h"

namespace tilemoe::experts {

// The ops of the family share these keys. Each has the first few.
enum Key : int32_t { kNarrow = 500, kMedium, kWide, kHopperNarrow, kHopperWide };

// A step takes this much of each row. In 8 bits, that is what shares a scale.
inline constexpr int32_t kKBlockBytes = 128;
static_assert(kKBlockBytes == kGroupColumns);

// Rows are routes. Channels are rows of the weights: a column of the result has one, or two if
// gated.
struct Shape {
  int32_t rows;
  int32_t b_rows;
  int32_t wave_rows;
  int32_t wave_b_rows;
  int32_t most_stages;

  constexpr int32_t waves() const { return rows / wave_rows * (b_rows / wave_b_rows); }
  constexpr int32_t stage_bytes() const { return (rows + b_rows) * kKBlockBytes; }
  constexpr int32_t stage_scales() const { return rows + b_rows / 16; }

  // Of a row of sums in shared memory, against bank conflicts.
  constexpr int32_t acc_pitch() const { return b_rows + 8; }
};

constexpr Shape shape_of(int32_t key) {
  constexpr Shape kShapes[] = {
      {16, 64, 16, 16, 6},     // kNarrow
      {64, 256, 64, 32, 4},    // kMedium
      {128, 256, 64, 64, 4},   // kWide
      {16, 64, 16, 16, 12},    // kHopperNarrow
      {128, 256, 16, 256, 4},  // kHopperWide
  };
  return kShapes[key - kNarrow];
}

// A Hopper block has this many more threads, which feed the waves of its shape.
inline constexpr int32_t kProducerThreads = 128;

// Its stages start at multiples of this, the period of their swizzle.
inline constexpr int32_t kStageAlignment = 1024;

// Each block describes the weights to its copy engine in two maps of this size and alignment.
inline constexpr int32_t kMapBytes = 128;

}  // namespace tilemoe::experts
