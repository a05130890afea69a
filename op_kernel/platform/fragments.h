// How a wave holds the operands and the accumulators of a 16 × 16 MMA.
//
// A wave of 32 follows NVIDIA's mma.m16n8k16 and m16n8k32, two side by side. A wave of 64 follows
// AMD's 16 × 16 MFMA, with our B as its A, so that a lane's accumulators are neighbours in a
// row. The GPUs address by these tables, and the twin also multiplies by them.
#pragma once

#include "op_kernel/platform/eight_bit.h"

namespace tilemoe::matrix {

inline constexpr int kRows = 16;

// A fragment is one Word in each lane, and so this many words of each row.
inline constexpr int kWords = wave::kSize / kRows;

enum class Side { kA, kB };

// Where four bytes of an operand lie: their row, the word in that row, and the part of that word.
struct Quad {
  int row;
  int word;
  int part;
};

constexpr Quad quad_at(Side side, int lane, int part) {
  if (wave::kSize == 64) return {lane % 16, lane / 16, part};
  if (side == Side::kA) return {lane / 4 + part % 2 * 8, part / 2, lane % 4};
  return {lane / 4 + part / 2 * 8, part % 2, lane % 4};
}

inline constexpr int kAccumulators = kRows * kRows / wave::kSize;  // In a lane,
inline constexpr int kRun = wave::kSize / 16;  // in runs of neighbours in a row.

template <class Accumulator>
struct Accumulators {
  Accumulator values[kAccumulators];
};

template <class T>
using AccumulatorOf = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

template <class T>
inline constexpr bool kDoubleK = false;

template <class T, int kM, int kN>
__device__ void mma_double_k(Accumulators<float> (&acc)[kM][kN], const Word (&a_low)[kM],
                             const Word (&b_low)[kN], const Word (&a_high)[kM],
                             const Word (&b_high)[kN]);

struct Cell {
  int row;
  int column;
};

constexpr Cell accumulator_at(int lane, int i) {
  if (wave::kSize == 64) return {lane % 16, lane / 16 * 4 + i};
  return {lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2};
}

// Four elements of a row, as float16. Which go together does not matter, as both operands are
// treated alike.
struct HalfPairs {
  uint32_t low;
  uint32_t high;
};

// fp8 to float16, for chips that have no instruction for it. Shifted into a Half's fields,
// subnormals stay subnormal and only the exponent's bias is wrong: multiply(pair, factors) makes up
// for that.
template <Float8 T, class Multiply>
__device__ HalfPairs widen_by_shifts(uint32_t quad, Multiply multiply) {
  const auto upper_bytes = [&](uint32_t bytes) {
    const uint32_t signs = bytes & 0x80008000;
    const uint32_t magnitudes = bytes >> 1 & 0x3f803f80;
    uint32_t nans = 0;
    if constexpr (T::kHasNegativeZero) {
      nans = (magnitudes + 0x00800080) & 0x40004000;  // Only all ones carry this far.
    } else {
      nans = (signs >> 1 & ~(magnitudes + 0x3f803f80)) / 0x4000 * 0x7e00;  // Only zeros do not.
    }
    return multiply(signs | magnitudes | nans, ((30 - T::kBias) << 10) * 0x10001);
  };
  return {upper_bytes(quad << 8), upper_bytes(quad)};
}

}  // namespace tilemoe::matrix
