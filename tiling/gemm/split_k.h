// linear for a few tokens, whose tiles alone would leave most cores idle.
#pragma once

#include <cstdint>

#include "generated/linear.h"
#include "tiling/divisor.h"

namespace tilemoe::ops::linear::split {

inline constexpr int32_t kTile = 16;         // A block's tokens, and its rows of w.
inline constexpr int32_t kStepColumns = 32;  // A wave takes this many of each row at a time,
inline constexpr int32_t kDepth = 4;         // with this many steps in flight.
inline constexpr int32_t kThreads = 512;

struct Tiling {
  int32_t tokens;
  int32_t channels;
  int32_t columns;
  int32_t tiles;
  Divisor channel_tiles;
  DType bias;
  bool wide_out;
  Region<float> partials;  // In shared memory: a tile for each wave.
};

// Plans the call and returns true, if this is the way that it should or must go.
bool tile(const Call& call, Plan& plan);

}  // namespace tilemoe::ops::linear::split
