// The primitives of matrix.h on NVIDIA: ldmatrix, mma.sync and cp.async.
#pragma once

#include "op_kernel/platform/fragments.h"
#include "tiling/platform.h"

namespace tilemoe {

inline constexpr Abilities kAbilities = Abilities::of(Vendor::kCuda, wave::kSize);

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

namespace matrix {

// ldmatrix.x4: lane 8p + r gives the address of the word that lanes 4r to 4r + 3 receive, four
// bytes each, as their part p.
template <Side kSide, class WordAt>
__device__ Word load(WordAt word_at) {
  const Quad named = quad_at(kSide, wave::lane() % 8 * 4, wave::lane() / 8);
  Word fragment;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment.parts[0]), "=r"(fragment.parts[1]), "=r"(fragment.parts[2]),
                 "=r"(fragment.parts[3])
               : "r"(shared_address(word_at(named.row, named.word)))
               : "memory");
  return fragment;
}

template <class T>
inline constexpr bool kNative = !Float8<T>;

// The fp8 mma.sync came with CUDA 12.4. From sm_90 to sm_110, fp8 reaches the tensor cores only
// through wgmma or tcgen05: the assembler would widen the operands, and take more registers for it.
#if (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200) && CUDART_VERSION >= 12040
template <>
inline constexpr bool kNative<Float8Fn> = true;
#endif

#define TILEMOE_MMA(form, kind, acc, a, b)                                        \
  asm volatile("mma.sync.aligned." form                                           \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind((acc)[0]), kind((acc)[1]), kind((acc)[2]), kind((acc)[3])   \
               : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))

template <class T, int kM, int kN>
__device__ void mma_natively(Accumulators<AccumulatorOf<T>> (&acc)[kM][kN], const Word (&a)[kM],
                             const Word (&b)[kN]) {
  TILEMOE_UNROLL
  for (int m = 0; m < kM; ++m) {
    TILEMOE_UNROLL
    for (int n = 0; n < 2 * kN; ++n) {
      AccumulatorOf<T>* four = acc[m][n / 2].values + n % 2 * 4;
      const uint32_t* two = b[n / 2].parts + n % 2 * 2;
      if constexpr (std::is_same_v<T, Half>) {
        TILEMOE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", four, a[m].parts, two);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        TILEMOE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", four, a[m].parts, two);
      } else if constexpr (std::is_same_v<T, Float8Fn>) {
        TILEMOE_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", four, a[m].parts, two);
      } else {
        TILEMOE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", four, a[m].parts, two);
      }
    }
  }
}

#undef TILEMOE_MMA

template <Float8 T>
__device__ HalfPairs widen(uint32_t quad) {
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, Float8Fn>) {
    HalfPairs pairs;
    asm("{ .reg .b16 low, high;"
        "  mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low;"
        "  cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.low), "=r"(pairs.high)
        : "r"(quad));
    return pairs;
  } else
#endif
    return widen_by_shifts<T>(quad, [](uint32_t pair, uint32_t factors) {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
      return pair;
    });
}

__device__ inline void keep_order() {}  // A barrier does as much.

// Only named, by the mainloop that NVIDIA does not use.
template <int kCount>
__device__ void interleave_copies();

}  // namespace matrix

using NativeWord = Word;
__device__ inline void keep_whole(NativeWord& /*word*/) {}

// The same mainloop takes a few more registers on Blackwell.
#if __CUDA_ARCH__ >= 1000
inline constexpr bool kShortOfRegisters = true;
#else
inline constexpr bool kShortOfRegisters = false;
#endif

// With a source size of 0, cp.async reads nothing and writes zeros. Only 16 bytes can bypass L1.
template <class Unit>
__device__ void start_copy(Unit* to, const Unit* from, bool wanted) {
  if constexpr (sizeof(Unit) == sizeof(Word)) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(wanted ? 4 : 0)
                 : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// cp.async.wait_group takes a constant. Leaving fewer pending is always safe.
__device__ inline void await_copies(int pending) {
  if (pending >= 4) {
    asm volatile("cp.async.wait_group 4;" ::: "memory");
  } else if (pending >= 2) {
    asm volatile("cp.async.wait_group 2;" ::: "memory");
  } else if (pending == 1) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

}  // namespace tilemoe
