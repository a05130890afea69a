// The primitives of math.h on the CPU twin.
#pragma once

#include <cmath>

#include "op_kernel/platform/cpu/device.h"

namespace tilemoe {

namespace wave {

inline uint32_t max_word(uint32_t value) { return twin::max(value); }

}  // namespace wave

inline float fast_exp2(float value) { return std::exp2(value); }
inline float fast_reciprocal(float value) { return 1.0F / value; }

// In double, since the host is slow to multiply subnormal floats. What kernels ask for is exact in
// a float, and so is rounded only once. A bfloat16 that is wrongly said to be exact becomes NaN.
template <class T, bool kExact = false>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto value = [&](uint32_t pair) -> double {
      return to_float(T{static_cast<uint16_t>(pair >> shift)});
    };
    const auto sum = static_cast<float>(value(a) * value(b) + value(c));
    const bool inexact = std::isnormal(sum) && (bit_cast<uint32_t>(sum) & 0xffff) != 0;
    return kExact && std::is_same_v<T, BFloat16> && inexact ? NAN : sum;
  };
  return pack_pair<T>(half(0), half(16));
}

inline uint32_t both_halves(uint32_t pair, int half) {
  return (pair >> 16 * half & 0xffff) * 0x10001;
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}

template <class T>
inline constexpr bool kPacksNatively = false;

template <class T>
uint32_t pack_quad_natively(float a, float b, float c, float d);

}  // namespace tilemoe
