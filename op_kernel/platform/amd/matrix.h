// The primitives of matrix.h on AMD CDNA: MFMA, and hints for the instruction scheduler.
#pragma once

#include "op_kernel/platform/fragments.h"
#include "tiling/platform.h"

namespace tilemoe {

inline constexpr Abilities kAbilities = Abilities::of(Vendor::kRocm, wave::kSize);

namespace matrix {

template <Side kSide, class WordAt>
__device__ Word load(WordAt word_at) {
  const Quad first = quad_at(kSide, wave::lane(), 0);
  return *word_at(first.row, first.word);
}

template <class T>
inline constexpr bool kNative = !Float8<T>;
#if defined(__gfx942__)
template <>
inline constexpr bool kNative<Float8Fnuz> = true;
#elif defined(__gfx950__)
template <>
inline constexpr bool kNative<Float8Fn> = true;
template <>
inline constexpr bool kDoubleK<Float8Fn> = true;
#endif

// In every 16 × 16 MFMA, row r of an operand is in lanes r, r + 16, r + 32 and r + 48. Which of the
// row's bytes each brings does not matter, as both operands are treated alike. So the instructions
// differ only in how much they take of a lane, which is a Slice.
template <class T>
struct Mfma {
#if defined(__gfx950__)
  static constexpr int kParts = Float8<T> ? 2 : 4;
#elif defined(__gfx90a__)
  static constexpr int kParts = sizeof(T);
#else
  static constexpr int kParts = 2;
#endif
  struct Slice {
    uint32_t parts[kParts];
  };
  using Four = Vector<AccumulatorOf<T>, 4>;

  __device__ static Slice slice(const Word& word, int first) {
    Slice slice;
    TILEMOE_UNROLL
    for (int i = 0; i < kParts; ++i) slice.parts[i] = word.parts[first + i];
    return slice;
  }

#define TILEMOE_MFMA(name, ...) \
  __builtin_amdgcn_mfma_##name(bit_cast<__VA_ARGS__>(a), bit_cast<__VA_ARGS__>(b), acc, 0, 0, 0)

  __device__ static Four add(Four acc, Slice a, Slice b) {
    if constexpr (Float8<T>) {
      return TILEMOE_MFMA(f32_16x16x32_fp8_fp8, int64_t);
#if defined(__gfx950__)
    } else if constexpr (std::is_same_v<T, Half>) {
      return TILEMOE_MFMA(f32_16x16x32_f16, Vector<_Float16, 8>);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return TILEMOE_MFMA(f32_16x16x32_bf16, Vector<__bf16, 8>);
    } else {
      return TILEMOE_MFMA(i32_16x16x64_i8, Vector<int32_t, 4>);
#else
    } else if constexpr (std::is_same_v<T, Half>) {
      return TILEMOE_MFMA(f32_16x16x16f16, Vector<_Float16, 4>);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return TILEMOE_MFMA(f32_16x16x16bf16_1k, Vector<int16_t, 4>);
    } else if constexpr (kParts == 1) {
      return TILEMOE_MFMA(i32_16x16x16i8, int32_t);
    } else {
      return TILEMOE_MFMA(i32_16x16x32_i8, int64_t);
#endif
    }
  }

#undef TILEMOE_MFMA
};

// Successive MFMAs go to different accumulators, so that none waits for the one before.
template <class T, int kM, int kN>
__device__ void mma_natively(Accumulators<AccumulatorOf<T>> (&acc)[kM][kN], const Word (&a)[kM],
                             const Word (&b)[kN]) {
  using M = Mfma<T>;
  TILEMOE_UNROLL
  for (int first = 0; first < 4; first += M::kParts) {
    TILEMOE_UNROLL
    for (int i = 0; i < kM * kN; ++i) {
      Accumulators<AccumulatorOf<T>>& tile = acc[i / kN][i % kN];
      tile = bit_cast<Accumulators<AccumulatorOf<T>>>(M::add(bit_cast<typename M::Four>(tile),
                                                             M::slice(b[i % kN], first),
                                                             M::slice(a[i / kN], first)));
    }
  }
}

#if defined(__gfx950__)
// Twice the rate of the 32-deep fp8 MFMA. The zeros choose e4m3 on both sides, and no block scales.
template <class T, int kM, int kN>
__device__ void mma_double_k(Accumulators<float> (&acc)[kM][kN], const Word (&a_low)[kM],
                             const Word (&b_low)[kN], const Word (&a_high)[kM],
                             const Word (&b_high)[kN]) {
  const auto joined = [](const Word& low, const Word& high) {
    using Parts = Vector<int32_t, 4>;
    return __builtin_shufflevector(bit_cast<Parts>(low), bit_cast<Parts>(high), 0, 1, 2, 3, 4, 5, 6,
                                   7);
  };
  TILEMOE_UNROLL
  for (int i = 0; i < kM * kN; ++i) {
    Accumulators<float>& tile = acc[i / kN][i % kN];
    tile = bit_cast<Accumulators<float>>(__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        joined(b_low[i % kN], b_high[i % kN]), joined(a_low[i / kN], a_high[i / kN]),
        bit_cast<Vector<float, 4>>(tile), 0, 0, 0, 0, 0, 0));
  }
}
#endif

template <Float8 T>
__device__ HalfPairs widen(uint32_t quad) {
  return widen_by_shifts<T>(quad, [](uint32_t pair, uint32_t factors) {
    using Halves = Vector<_Float16, 2>;
    return bit_cast<uint32_t>(bit_cast<Halves>(pair) * bit_cast<Halves>(factors));
  });
}

__device__ inline void keep_order() { __builtin_amdgcn_sched_barrier(0); }

template <int kCount>
__device__ void interleave_copies() {
  constexpr int kMfma = 0x8;
  constexpr int kGlobalLoad = 0x20;
  constexpr int kLdsStore = 0x200;
  TILEMOE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    __builtin_amdgcn_sched_group_barrier(kLdsStore, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kGlobalLoad, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kMfma, 2, 0);
  }
}

}  // namespace matrix

// Only named, by the mainloop that CDNA does not use.
inline constexpr bool kShortOfRegisters = false;
template <class Unit>
__device__ void start_copy(Unit* to, const Unit* from, bool wanted);
__device__ void commit_copies();
__device__ void await_copies(int pending);

}  // namespace tilemoe
