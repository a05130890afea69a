// The primitives of math.h on AMD CDNA.
#pragma once

#include "op_kernel/platform/amd/device.h"

namespace tilemoe {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

namespace wave {

// One step of a scan by data-parallel primitives. A lane that the move does not reach reads 0.
template <int kMove, int kRows>
__device__ inline uint32_t max_with_moved(uint32_t value) {
  const uint32_t moved =
      __builtin_amdgcn_update_dpp(0, static_cast<int>(value), kMove, kRows, 0xf, false);
  return moved > value ? moved : value;
}

// Scans each row of 16 lanes, then passes the rows' results up to the last lane.
__device__ inline uint32_t max_word(uint32_t value) {
  constexpr int kRowShiftRight = 0x110;
  constexpr int kBroadcast15 = 0x142;
  constexpr int kBroadcast31 = 0x143;
  value = max_with_moved<kRowShiftRight + 1, 0xf>(value);
  value = max_with_moved<kRowShiftRight + 2, 0xf>(value);
  value = max_with_moved<kRowShiftRight + 4, 0xf>(value);
  value = max_with_moved<kRowShiftRight + 8, 0xf>(value);
  value = max_with_moved<kBroadcast15, 0xa>(value);
  value = max_with_moved<kBroadcast31, 0xc>(value);
  return __builtin_amdgcn_readlane(static_cast<int>(value), kSize - 1);
}

}  // namespace wave

__device__ inline float fast_exp2(float value) { return __builtin_exp2f(value); }
__device__ inline float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

// v_perm_b32 takes a byte of its selector for each byte.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t pairs = (selector | selector << 8) & 0x00ff00ff;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

__device__ inline uint32_t both_halves(uint32_t pair, int half) {
  const uint16_t bits = bit_cast<Vector<uint16_t, 2>>(pair)[half];
  return bit_cast<uint32_t>(Vector<uint16_t, 2>{bits, bits});
}

// CDNA has no packed arithmetic in bfloat16, but it has in float32.
template <class T, bool kExact = false>
__device__ inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, Half>) {
    const auto halves = bit_cast<Vector<_Float16, 2>, uint32_t>;
    return bit_cast<uint32_t>(__builtin_elementwise_fma(halves(a), halves(b), halves(c)));
  } else {
    const auto floats = [](uint32_t pair) {
      return bit_cast<Vector<float, 2>>(Vector<uint32_t, 2>{pair << 16, pair & 0xffff0000});
    };
    const auto sums = __builtin_elementwise_fma(floats(a), floats(b), floats(c));
#if defined(__gfx950__)
    return bit_cast<uint32_t>(__builtin_convertvector(sums, Vector<__bf16, 2>));
#else
    auto bits = bit_cast<Vector<uint32_t, 2>>(sums);
    if constexpr (!kExact) bits += 0x7fff + (bits >> 16 & 1);
    return permute_bytes(bits[0], bits[1], 0x7632);
#endif
  }
}

template <class T>
inline constexpr bool kPacksNatively = false;

template <class T>
__device__ uint32_t pack_quad_natively(float a, float b, float c, float d);

#if defined(__gfx942__) || defined(__gfx950__)
// One instruction serves each chip's own flavour.
#if defined(__gfx942__)
using NativeFloat8 = Float8Fnuz;
#else
using NativeFloat8 = Float8Fn;
#endif

template <>
inline constexpr bool kPacksNatively<NativeFloat8> = true;

// The instruction turns overflow into NaN.
template <>
__device__ inline uint32_t pack_quad_natively<NativeFloat8>(float a, float b, float c, float d) {
  const auto clamp = [](float value) {
    constexpr float kLimit = NativeFloat8::kLargest;
    return value == value ? __builtin_amdgcn_fmed3f(value, -kLimit, kLimit) : value;
  };
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(clamp(a), clamp(b), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamp(c), clamp(d), low, true);
}
#endif

}  // namespace tilemoe
