// The primitives of matrix.h on AMD CDNA: MFMA, and copies that wait in registers.
#pragma once

#include "op_kernel/platform/fragments.h"
#include "tiling/platform.h"

namespace tilemoe {

inline constexpr Abilities kAbilities = Abilities::of(Vendor::kRocm, wave::kSize);

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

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
#endif

// Eight bytes from each lane. An MFMA takes its k from the four lanes that share a row,
// and which bytes those bring does not matter, as both operands are treated alike.
template <class T, class Four>
__device__ Four mfma(int64_t a, int64_t b, Four acc) {
  if constexpr (std::is_same_v<T, Half>) {
    using Halves = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(a), bit_cast<Halves>(b), acc, 0,
                                                 0, 0);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    using Shorts = Vector<int16_t, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(a), bit_cast<Shorts>(b), acc,
                                                     0, 0, 0);
  } else if constexpr (Float8<T>) {
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, acc, 0, 0, 0);
  } else {
#if defined(__gfx90a__)
    acc = __builtin_amdgcn_mfma_i32_16x16x16i8(static_cast<int>(a), static_cast<int>(b), acc, 0, 0,
                                               0);
    return __builtin_amdgcn_mfma_i32_16x16x16i8(static_cast<int>(a >> 32),
                                                static_cast<int>(b >> 32), acc, 0, 0, 0);
#else
    return __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, acc, 0, 0, 0);
#endif
  }
}

template <class T, int kM, int kN>
__device__ void mma_natively(Accumulators<AccumulatorOf<T>> (&acc)[kM][kN], const Word (&a)[kM],
                             const Word (&b)[kN]) {
  TILEMOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    TILEMOE_UNROLL
    for (int i = 0; i < kM * kN; ++i) {
      const auto eight_bytes = [&](const Word& word) {
        return bit_cast<int64_t>(
            Vector<uint32_t, 2>{word.parts[2 * half], word.parts[2 * half + 1]});
      };
      Accumulators<AccumulatorOf<T>>& tile = acc[i / kN][i % kN];
      tile = bit_cast<Accumulators<AccumulatorOf<T>>>(
          mfma<T>(eight_bytes(b[i % kN]), eight_bytes(a[i / kN]),
                  bit_cast<Vector<AccumulatorOf<T>, 4>>(tile)));
    }
  }
}

template <Float8 T>
__device__ HalfPairs widen(uint32_t quad) {
  return widen_by_shifts<T>(quad, [](uint32_t pair, uint32_t factors) {
    using Halves = Vector<_Float16, 2>;
    return bit_cast<uint32_t>(bit_cast<Halves>(pair) * bit_cast<Halves>(factors));
  });
}

}  // namespace matrix

template <class Unit, int kCount>
class Copier {
 public:
  // A global load. A flat one would count in lgkmcnt, and hold up every wait for LDS.
  __device__ void start(int i, Unit* /*to*/, const Unit* from, bool /*wanted*/) {
    held_[i] = *(const __attribute__((address_space(1))) Native*)from;
  }

  __device__ void finish(int i, Unit* to, bool wanted) {
    *reinterpret_cast<Native*>(to) = wanted ? held_[i] : Native{};
  }

 private:
  using Native = std::conditional_t<std::is_same_v<Unit, Word>, NativeWord, Unit>;
  Native held_[kCount];
};

__device__ inline void commit_copies() {}
__device__ inline void await_copies(int /*pending*/) {}

}  // namespace tilemoe
