// The primitives of matrix.h on the CPU twin. One lane multiplies for its wave, and copies complete
// as late as a GPU's may.
#pragma once

#include <algorithm>
#include <array>

#include "op_kernel/platform/cpu/late_copies.h"
#include "op_kernel/platform/fragments.h"
#include "tiling/platform.h"

namespace tilemoe {

inline constexpr Abilities kAbilities = Abilities::of(Vendor::kCpu, wave::kSize);

namespace matrix {

template <Side kSide, class WordAt>
Word load(WordAt word_at) {
  const int lane = wave::lane();
  Word fragment;
  for (int part = 0; part < 4; ++part) {
    const Quad quad = quad_at(kSide, lane, part);
    fragment.parts[part] = word_at(quad.row, quad.word)->parts[quad.part];
  }
  return fragment;
}

// The twin multiplies as sm_89 does at a wave of 32, and as gfx950 does at 64.
template <class T>
inline constexpr bool kNative = !std::is_same_v<T, Float8Fnuz>;
template <>
inline constexpr bool kDoubleK<Float8Fn> = wave::kSize == 64;

template <Float8 T>
HalfPairs widen(uint32_t quad) {
  return widen_by_shifts<T>(quad, [](uint32_t pair, uint32_t factors) {
    const auto half = [](uint32_t bits) { return to_float(Half{static_cast<uint16_t>(bits)}); };
    return pack_pair<Half>(half(pair) * half(factors), half(pair >> 16) * half(factors >> 16));
  });
}

template <int kK>
void multiply_tile(float (&tile)[kRows][kRows], const float (&a)[kK][kRows],
                   const float (&b)[kK][kRows]) {
  for (int row = 0; row < kRows; ++row) {
    std::array<float, kRows> acc{};
    for (int k = 0; k < kK; ++k) {
#pragma GCC unroll 4
      for (int column = 0; column < kRows; ++column) acc[column] += a[k][row] * b[k][column];
    }
    std::ranges::copy(acc, tile[row]);
  }
}

// What a lane brings to an MMA.
template <class T>
struct Factors {
  static constexpr int kMost = 4;  // Fragments on a side.
  static constexpr int kPerQuad = 4 / sizeof(T);
  static constexpr int kK = kWords * 4 * kPerQuad;
  using Operand = float[kK][kRows];

  Accumulators<AccumulatorOf<T>>* acc;
  const Word* fragments[2];  // By side.
  int counts[2];

  static const Factors& of(void* lane) { return *static_cast<const Factors*>(lane); }

  static void collect(void* const* lanes, Side side, int fragment, Operand& operand) {
    for (int i = 0; i < wave::kSize * 4; ++i) {
      const Quad quad = quad_at(side, i / 4, i % 4);
      const Word& word = of(lanes[i / 4]).fragments[static_cast<int>(side)][fragment];
      int k = (quad.word * 4 + quad.part) * kPerQuad;
      for (const T element : bit_cast<std::array<T, kPerQuad>>(word.parts[i % 4]))
        operand[k++][quad.row] = to_float(element);
    }
  }

  // A float holds these few products of int8 exactly.
  static void multiply(void* const* lanes) {
    const auto [a_count, b_count] = of(lanes[0]).counts;
    Operand a;
    Operand b[kMost];
    for (int n = 0; n < b_count; ++n) collect(lanes, Side::kB, n, b[n]);
    for (int m = 0; m < a_count; ++m) {
      collect(lanes, Side::kA, m, a);
      for (int n = 0; n < b_count; ++n) {
        float tile[kRows][kRows];
        multiply_tile(tile, a, b[n]);
        for (int i = 0; i < kRows * kRows; ++i) {
          const Cell cell = accumulator_at(i / kAccumulators, i % kAccumulators);
          of(lanes[i / kAccumulators]).acc[m * b_count + n].values[i % kAccumulators] +=
              static_cast<AccumulatorOf<T>>(tile[cell.row][cell.column]);
        }
      }
    }
  }
};

template <class T, int kM, int kN>
void mma_natively(Accumulators<AccumulatorOf<T>> (&acc)[kM][kN], const Word (&a)[kM],
                  const Word (&b)[kN]) {
  static_assert(kN <= Factors<T>::kMost);
  Factors<T> mine{&acc[0][0], {a, b}, {kM, kN}};
  twin::together(&mine, &Factors<T>::multiply);
}

template <class T, int kM, int kN>
void mma_double_k(Accumulators<float> (&acc)[kM][kN], const Word (&a_low)[kM],
                  const Word (&b_low)[kN], const Word (&a_high)[kM], const Word (&b_high)[kN]) {
  mma_natively<T>(acc, a_low, b_low);
  mma_natively<T>(acc, a_high, b_high);
}

inline void keep_order() {}

template <int kCount>
void interleave_copies() {}

}  // namespace matrix

using NativeWord = Word;
inline void keep_whole(NativeWord& /*word*/) {}

// So that the twin reaches the addresses that are held, and those that are not.
inline constexpr bool kShortOfRegisters = true;

template <class Unit>
void start_copy(Unit* to, const Unit* from, bool wanted) {
  twin::copy_late(to, wanted ? from : nullptr, sizeof(Unit));
}

using twin::await_copies;
using twin::commit_copies;

}  // namespace tilemoe
