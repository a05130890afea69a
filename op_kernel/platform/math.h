// Arithmetic that chips have instructions for. Each platform's math.h supplies:
//
//   wave::max_word(v)          the largest uint32_t, in every lane
//   fast_exp2, fast_reciprocal within 2 units in the last place; subnormals may become zero
//   fma_pairs<T, kExact>(a, b, c)   a × b + c on two finite 16-bit floats at once, with subnormals,
//                              rounded once. kExact says that only an underflow needs rounding.
//   both_halves(pair, half)    that 16-bit half, twice
//   permute_bytes(low, high, selector)   byte i is the one of those eight that nibble i names
//   kPacksNatively<T>, pack_quad_natively<T>   what the chip offers to eight_bit.h
#pragma once

#include "op_kernel/platform/platform.h"

#if defined(__HIP__)
#include "op_kernel/platform/amd/math.h"
#elif defined(__CUDACC__)
#include "op_kernel/platform/nvidia/math.h"
#else
#include "op_kernel/platform/cpu/math.h"
#endif

namespace tilemoe {

template <class T>
constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

__device__ inline float fast_exp(float value) { return fast_exp2(value * 1.44269504F); }
__device__ inline float sigmoid(float value) { return fast_reciprocal(1.0F + fast_exp(-value)); }

namespace wave {

// The largest, in every lane.
__device__ inline uint32_t max(uint32_t value) { return max_word(value); }

__device__ inline uint64_t max(uint64_t value) {
  const auto high = static_cast<uint32_t>(value >> 32);
  const uint32_t top = max_word(high);
  return uint64_t{top} << 32 | max_word(high == top ? static_cast<uint32_t>(value) : 0);
}

}  // namespace wave

}  // namespace tilemoe
