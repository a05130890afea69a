// The primitives of math.h on NVIDIA.
#pragma once

#include "op_kernel/platform/nvidia/device.h"

namespace tilemoe {

namespace wave {

__device__ inline uint32_t max_word(uint32_t value) { return __reduce_max_sync(~0U, value); }

}  // namespace wave

__device__ inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

template <class T, bool kExact = false>
__device__ inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// In this form the assembler folds it into the operand of an HFMA2.
__device__ inline uint32_t both_halves(uint32_t pair, int half) {
  if (half == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  }
  return pair;
}

__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

template <class T>
inline constexpr bool kPacksNatively = std::is_same_v<T, int8_t>;
#if __CUDA_ARCH__ >= 890
template <>
inline constexpr bool kPacksNatively<Float8Fn> = true;
#endif

template <class T>
__device__ inline uint32_t pack_quad_natively(float a, float b, float c, float d) {
  uint32_t quad;
  if constexpr (std::is_same_v<T, int8_t>) {
    asm("{ .reg .b32 high;"
        "  cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;"
        "  cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
        : "=r"(quad)
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)),
          "r"(__float2int_rn(d)));
  } else {
    asm("{ .reg .b16 low, high;"
        "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(quad)
        : "f"(a), "f"(b), "f"(c), "f"(d));
  }
  return quad;
}

}  // namespace tilemoe
