// How rows lie in a pipeline stage, and how those that cannot be copied as they are get there.
#pragma once

#include "op_kernel/gemm/args.h"
#include "tiling/gemm/configs.h"
#include "tiling/gemm/desc.h"

namespace tilemoe::gemm {

inline constexpr int kKBlockWords = kKBlockBytes / sizeof(Word);

// Where a word of a row lies in a stage: the 128-byte swizzle of TMA and wgmma. It also keeps
// ldmatrix free of bank conflicts, since the same word of eight rows is in eight different banks.
constexpr unsigned swizzled(unsigned row, unsigned word) {
  return row * kKBlockWords + (word ^ (row % 8));
}

// The same without a swizzle, where the same word of eight rows is one of wgmma's core matrices.
constexpr unsigned in_core_matrix(unsigned row, unsigned word) {
  return row / 8 * 8 * kKBlockWords + word * 8 + row % 8;
}

// Transposes 8 × 8 elements of 16 bits: calls `use(i, word)` with element i of all eight words.
template <class Use>
__device__ void transpose_block(const NativeWord (&words)[8], Use use) {
  TILEMOE_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    Word even;
    Word odd;
    TILEMOE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const uint32_t low = bit_cast<Word>(words[2 * part]).parts[pair];
      const uint32_t high = bit_cast<Word>(words[2 * part + 1]).parts[pair];
      even.parts[part] = (low & 0xffff) | high << 16;
      odd.parts[part] = low >> 16 | (high & 0xffff0000);
    }
    use(2 * pair, even);
    use(2 * pair + 1, odd);
  }
}

// AITER's shuffle_weight interleaves this many rows, word by word.
inline constexpr int kShuffledRows = 16;

// The first word of a row of an expert's weights.
__device__ inline const std::byte* weights_at(const View& weights, const GemmDesc& desc, int expert,
                                              int row) {
  const int within = desc.shuffled ? row % kShuffledRows : 0;
  return weights.at(expert, row - within) + within * sizeof(Word);
}

// A word of a row that is not made of whole aligned words. What is past `bytes` is zero.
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

}  // namespace tilemoe::gemm
