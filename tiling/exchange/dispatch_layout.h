#pragma once

#include <cstdint>

#include "generated/dispatch_layout.h"
#include "tiling/arena.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::dispatch_layout {

// A block lays out a chunk of kChunkTokens tokens at a time, as one bit for each token and rank.
inline constexpr int32_t kChunkWords = 8;
inline constexpr int32_t kChunkTokens = kChunkWords * 32;

// Divides by multiplying. Exact while the dividend times the divisor is under 2³¹.
struct SmallDivisor {
  uint32_t reciprocal;

  static constexpr SmallDivisor of(int64_t divisor) {
    return {static_cast<uint32_t>(ceil_div(int64_t{1} << 31, divisor))};
  }

  constexpr int32_t into(int32_t dividend) const {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(dividend) * 2} * reciprocal >> 32);
  }
};

// Which tokens of a chunk go to one rank.
struct Members {
  uint32_t bits[kChunkWords];
  uint8_t before_word[kChunkWords];  // The bits set in earlier words.
  int32_t before_chunk;
};

enum Stage : int32_t {
  kCount,   // Each block lays out its share as if no token came before it.
  kRebase,  // With several blocks: adds what came before, and sums the counts.
};

struct Tiling {
  Shares tokens;
  int32_t topk;
  int32_t experts;
  int32_t rank_size;
  int32_t experts_per_rank;
  SmallDivisor by_topk;
  SmallDivisor by_experts_per_rank;
  bool wide_ids;

  // Counts are R for the ranks followed by E for the experts.
  Region<int32_t> shared_counts;
  Region<Members> shared_members;  // [R]
  Region<int32_t> block_counts;    // [blocks, R + E], in the workspace

  void add_block_counts(int64_t blocks, Arena& workspace) {
    block_counts = workspace.add<int32_t>(blocks * (rank_size + experts));
  }
};

struct Problem {
  int64_t tokens;
  int64_t topk;
  int64_t experts;
  int64_t rank_size;
  DType id_type;
};

// Spreads the tokens over at most `blocks` blocks. dispatch lays out its tokens with this too.
Tiling tile_layout(const Problem& problem, int32_t blocks, Arena& shared);

}  // namespace tilemoe::ops::dispatch_layout
