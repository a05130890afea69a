// How rows lie in a stage of shared memory, and where they come from.
#pragma once

#include "op_kernel/gemm/args.h"
#include "op_kernel/platform/loops.h"

namespace tilemoe::experts {

inline constexpr int kKBlockWords = kKBlockBytes / sizeof(Word);

// Where a word of a row lies in a stage. The same word of eight rows is in eight different banks.
// It is also the layout that Hopper's copy engine and matrix units call the 128-byte swizzle.
constexpr unsigned swizzled(unsigned row, unsigned word) {
  return row * kKBlockWords + (word ^ (row % 8));
}

// AITER's shuffle interleaves this many rows, word by word.
inline constexpr int kShuffledRows = 16;

__device__ inline const std::byte* weights_at(const View& weights, const GemmDesc& desc, int expert,
                                              int row) {
  const int within = desc.shuffled ? row % kShuffledRows : 0;
  return weights.at(expert, row - within) + within * sizeof(Word);
}

// For rows that do not lie in whole aligned words. What is past `bytes` is zero.
__device__ inline Word read_bytes(const std::byte* from, int bytes) {
  uint64_t low = 0;
  uint64_t high = 0;
  const int count = least<int>(bytes, sizeof(Word));
  for (const int i : one_by_one(count)) {
    high = high << 8 | low >> 56;
    low = low << 8 | static_cast<uint8_t>(as_global(from)[count - 1 - i]);
  }
  return {{static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32),
           static_cast<uint32_t>(high), static_cast<uint32_t>(high >> 32)}};
}

}  // namespace tilemoe::experts
