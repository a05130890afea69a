// linear for a few tokens, whose tiles alone would leave most cores idle: split-K within a block.
#pragma once

#include <cstdint>

#include "generated/linear.h"
#include "tiling/divisor.h"

namespace tilemoe::ops::linear::split_k {

inline constexpr int32_t kTile = 16;    // A block's tokens, and its rows of w.
inline constexpr int32_t kKBlock = 32;  // The elements of each row that a wave takes at once.
inline constexpr int32_t kKBlocksInFlight = 4;  // For each wave.
inline constexpr int32_t kThreads = 512;

// What a block computes: a tile of y, or a dot product, which is a tile of 1 × 1.
enum Stage : int32_t { kTiles, kDots };

struct Tiling {
  int32_t m;
  int32_t n;
  int32_t k;
  int32_t tiles;
  Divisor n_tiles;
  DType bias;
  bool float32_out;
  Region<float> partials;  // In shared memory: a tile of accumulators for each wave.
};

// Plans the call and returns true, if its key is the split-K one, by choice or by force.
bool tile(const Call& call, Plan& plan);

}  // namespace tilemoe::ops::linear::split_k
