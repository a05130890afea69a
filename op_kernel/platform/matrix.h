// The matrix units. A wave multiplies 16 rows of one operand by 16 rows of another, each with its
// depth contiguous, into 16 × 16 sums. fragments.h says which lane holds what.
//
// Each platform's matrix.h supplies:
//
//   matrix::load<kSide>(word_at)   a fragment from shared memory, where word_at(row, word) points
//   matrix::kNative<T>, multiply_natively<T>   what the chip offers to multiply()
//   matrix::widen<T>(quad)         four fp8 as two pairs of Half
//   Copier<Unit, kCount>           copies to shared memory that run behind the arithmetic:
//     start(i, to, from, wanted)     the thread's i-th of a batch, or zeros; `from` is readable
//     finish(i, to, wanted)          after await_copies, and before a barrier
//   commit_copies()                ends a batch, of all the thread's copiers
//   await_copies(pending)          waits for all but the latest `pending` batches
//
// With a wave of 32, a copy may write its target at any time until it has been awaited. With a wave
// of 64 it stays in registers until finish(), so only one batch can be under way.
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

// Where this lane's i-th sum lies: in which row of the left operand, and of the right.
__device__ inline int row(int i) { return accumulator_at(wave::lane(), i).row; }
__device__ inline int column(int i) { return accumulator_at(wave::lane(), i).column; }

// Half of a fragment's depth, as a fragment of Half.
template <class T>
__device__ Word widened(const Word& fragment, int half) {
  const auto pair = [&](int part) {
    const HalfPairs pairs = widen<T>(fragment.parts[part]);
    return half == 0 ? pairs.low : pairs.high;
  };
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

// sums[m][n] += left[m] × right[n]ᵀ. A collective. A sum depends on its own two rows alone.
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
