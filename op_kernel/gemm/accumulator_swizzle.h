// Where the portable kernels put accumulators in shared memory, so that no access has a bank
// conflict. tests/ut/twin_memory_test.cpp counts them.
#pragma once

#include "op_kernel/platform/fragments.h"
#include "tiling/vectors.h"

namespace tilemoe::gemm {

// In the epilogue a thread reads a vector as two words. A row holds all first words and then all
// second ones, so that neighbouring lanes read neighbouring words. An XOR then parts the rows that
// the banks serve together, whether the MMAs' lanes write them or short rows share a wave.
template <unsigned kColumns>
struct AccumulatorSwizzle {
  static constexpr unsigned kPerWord = kVector / 2;

  // The place in its row of a vector's first or second word, counted in floats.
  constexpr unsigned operator()(unsigned row, unsigned vector, unsigned half) const {
    const unsigned word = half * (kColumns / kVector) + vector;
    const unsigned by_row = wave::kSize == 32 ? row % 4 | (row & 1) << 2 : row % 8 | (row & 2) << 2;
    return (word ^ half << 2 ^ by_row) * kPerWord;
  }

  static constexpr unsigned place_of(unsigned row, unsigned column) {
    return AccumulatorSwizzle()(row, column / kVector, column / kPerWord % 2) + column % kPerWord;
  }
};

// The place of a column in one MMA's tile, which is read a float a thread. It is its own inverse.
constexpr unsigned place_in_tile(unsigned row, unsigned column) {
  return column ^ (row & 2) << 2 ^ (row & 4);
}

}  // namespace tilemoe::gemm
