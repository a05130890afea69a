// The tensor cores' MMA: mma.sync on NVIDIA, MFMA on AMD. A wave multiplies 16 rows of A by 16 rows
// of B, both k-major, into 16 × 16 accumulators. fragments.h says which lane holds what.
//
// Each platform's matrix.h supplies:
//
//   kAbilities                     see tiling/platform.h
//   matrix::load<kSide>(word_at)   a fragment from shared memory, where word_at(row, word) points
//   matrix::kNative<T>, mma_natively<T>   the dtypes that the chip has an MMA for, and that MMA
//   matrix::widen<T>(quad)         four fp8 as two pairs of Half
//   Copier<Unit, kCount>           copies from global to shared memory that overlap the MMAs:
//     start(i, to, from, wanted)     the thread's i-th of a batch, or zeros; `from` is readable
//     finish(i, to, wanted)          after await_copies, and before a barrier
//   commit_copies()                ends a batch, of all the thread's copiers
//   await_copies(pending)          waits for all but the latest `pending` batches
//
// With kAbilities.async_copies, a copy may write its target at any time until it has been awaited.
// Otherwise it stays in registers until finish(), so only one batch can be under way.
#pragma once

#include "op_kernel/platform/fragments.h"

#if defined(__HIP__)
#include "op_kernel/platform/amd/matrix.h"
#elif defined(__CUDACC__)
#include "op_kernel/platform/nvidia/matrix.h"
#else
#include "op_kernel/platform/cpu/matrix.h"
#endif

namespace tilemoe::matrix {

// Where this lane's i-th accumulator lies: in which row of A, and in which row of B.
__device__ inline int row(int i) { return accumulator_at(wave::lane(), i).row; }
__device__ inline int column(int i) { return accumulator_at(wave::lane(), i).column; }

// One half of an fp8 fragment's k, as a fragment of float16.
template <class T>
__device__ Word widened(const Word& fragment, int half) {
  const auto pair = [&](int part) {
    const HalfPairs pairs = widen<T>(fragment.parts[part]);
    return half == 0 ? pairs.low : pairs.high;
  };
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

// acc[m][n] += a[m] × b[n]ᵀ. A wave collective. An accumulator depends on its own two rows alone.
template <class T, int kM, int kN>
__device__ void mma(Accumulators<AccumulatorOf<T>> (&acc)[kM][kN], const Word (&a)[kM],
                    const Word (&b)[kN]) {
  if constexpr (kNative<T>) {
    mma_natively<T>(acc, a, b);
  } else {
    TILEMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Word wide_a[kM];
      Word wide_b[kN];
      TILEMOE_UNROLL
      for (int m = 0; m < kM; ++m) wide_a[m] = widened<T>(a[m], half);
      TILEMOE_UNROLL
      for (int n = 0; n < kN; ++n) wide_b[n] = widened<T>(b[n], half);
      mma_natively<Half>(acc, wide_a, wide_b);
    }
  }
}

}  // namespace tilemoe::matrix
