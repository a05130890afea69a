// int8 and the two flavours of fp8.
//
//   kLargest<T>                 the largest finite value
//   pack_quad<T>(a, b, c, d)    four bytes, the first lowest
//   to_float(value)
//
// Packing rounds to nearest even and saturates. NaN stays NaN in fp8, and is 0 in int8.
#pragma once

#include "op_kernel/platform/math.h"

namespace tilemoe {

template <class T>
inline constexpr float kLargest = T::kLargest;
template <>
inline constexpr float kLargest<int8_t> = 127.0F;

template <class T>
concept Float8 = std::is_same_v<T, Float8Fn> || std::is_same_v<T, Float8Fnuz>;

__device__ inline float to_float(int8_t value) { return value; }

template <Float8 T>
__device__ inline float to_float(T value) {
  const bool is_nan = (T::kHasNegativeZero ? value.bits & 0x7f : value.bits) == T::kNan;
  // In a float's fields, subnormals stay subnormal and only the exponent's bias is wrong.
  const auto unscaled = bit_cast<float>((value.bits & 0x80U) << 24 | (value.bits & 0x7fU) << 20);
  return is_nan ? NAN : unscaled * bit_cast<float>((254U - T::kBias) << 23);
}

// float32 to one byte, for chips that have no instruction for it.
template <class T>
__device__ inline uint32_t round_to_byte(float value) {
  if constexpr (Float8<T>) {
    // Adding a power of two whose last place is the fp8's makes the adder round. What it leaves in
    // the mantissa counts steps from zero, or from the binade below.
    constexpr uint32_t kLeastExponent = 128 - T::kBias;
    const float magnitude = fminf(fabsf(value), kLargest<T>);
    const uint32_t exponent = greatest(bit_cast<uint32_t>(magnitude) >> 23, kLeastExponent);
    const uint32_t steps = bit_cast<uint32_t>(magnitude + bit_cast<float>((exponent + 20) << 23));
    const uint32_t code = (steps & 0x1f) + (exponent - kLeastExponent) * 8;
    const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80;
    if (value != value) return T::kNan;
    return T::kHasNegativeZero || code != 0 ? sign | code : 0;
  } else {
    if (value != value) return 0;
    return static_cast<int32_t>(rintf(fminf(fmaxf(value, -128.0F), 127.0F))) & 0xff;
  }
}

template <class T>
__device__ inline uint32_t pack_quad(float a, float b, float c, float d) {
  if constexpr (kPacksNatively<T>) {
    return pack_quad_natively<T>(a, b, c, d);
  } else {
    return round_to_byte<T>(a) | round_to_byte<T>(b) << 8 | round_to_byte<T>(c) << 16 |
           round_to_byte<T>(d) << 24;
  }
}

}  // namespace tilemoe
