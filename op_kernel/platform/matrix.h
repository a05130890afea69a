// The tensor cores' MMA: mma.sync on NVIDIA, MFMA on AMD. A wave multiplies 16 rows of A by 16 rows
// of B, both k-major, into 16 × 16 accumulators. fragments.h says which lane holds what.
//
// Each platform's matrix.h supplies:
//
//   kAbilities                     see tiling/platform.h
//   matrix::load<kSide>(word_at)   a fragment from shared memory, where word_at(row, word) points
//   matrix::kNative<T>, mma_natively<T>   the dtypes that the chip has an MMA for, and that MMA
//   matrix::widen<T>(quad)         four fp8 as two pairs of Half
//   matrix::kDoubleK<T>, mma_double_k<T>   those whose fastest MMA takes two fragments a side
//
// With kAbilities.async_copies, for copies from global to shared memory that overlap the MMAs:
//
//   start_copy(to, from, wanted)   of a Word or a float, or of zeros, which reads nothing. It may
//                                  write its target at any time until it has been awaited.
//   commit_copies()                ends the thread's batch of copies
//   await_copies(pending)          waits for all but its latest `pending` batches
//   kShortOfRegisters              whether the widest tile leaves too few for every copy's address
//
// Without, for loads that wait in registers:
//
//   NativeWord                     a Word that the compiler keeps in consecutive registers
//   keep_whole(word)               a NativeWord stays in the registers of its load until here
//   matrix::keep_order()           no instruction is scheduled across this
//   matrix::interleave_copies<n>() spreads the n stores and n loads before it among the MMAs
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

// Accumulators that are neighbours in a row, for one store.
struct alignas(kRun * sizeof(float)) Run {
  float values[kRun];
};

__device__ inline Run run_from(const Accumulators<float>& acc, int first) {
  Run run;
  TILEMOE_UNROLL
  for (int i = 0; i < kRun; ++i) run.values[i] = acc.values[first + i];
  return run;
}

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
