// The epilogue's activation functions.
#pragma once

#include "op_kernel/platform/math.h"
#include "tiling/gemm/desc.h"

namespace tilemoe::gemm {

// cap × tanh(v / cap) within 3e-5, in a third of tanhf's instructions. A cap of 0 is none.
class SoftCap {
 public:
  __device__ explicit SoftCap(float cap)
      : cap_(cap), slope_(cap > 0 ? 2 * fast_reciprocal(cap) : 0) {}

  // tanh(z) is 2 × sigmoid(2z) - 1. Near 0 that cancels, but there tanh(z) is z.
  __device__ float operator()(float v) const {
    return fabsf(v * slope_) >= 0x1p-6F ? cap_ * fmaf(sigmoid(v * slope_), 2, -1) : v;
  }

 private:
  const float cap_;
  const float slope_;
};

__device__ inline float silu(float v) { return v * sigmoid(v); }
__device__ inline float relu2(float v) { return v < 0 ? 0 : v * v; }

__device__ inline float at_most(float v, float limit) { return v > limit ? limit : v; }
__device__ inline float within(float v, float limit) {
  return fabsf(v) > limit ? copysignf(limit, v) : v;
}

__device__ inline float clamped_swiglu(const Activation& activation, float gate, float up) {
  const float held = at_most(gate, activation.limit);
  return held * sigmoid(activation.alpha * held) * (within(up, activation.limit) + 1);
}

// Calls `use(act)` if the function is one of the gate alone.
template <class Use>
__device__ void with_unary(Function function, Use use) {
  switch (function) {
    case Function::kSilu:
      return use([](float g) { return silu(g); });
    case Function::kGelu:
      return use([](float g) { return g * fmaf(erff(g * 0.70710678F), 0.5F, 0.5F); });
    case Function::kGeluTanh:  // (1 + tanh(v)) / 2 is sigmoid(2v).
      return use([](float g) { return g * sigmoid(g * fmaf(g * g, 0.07135482F, 1.59576912F)); });
    case Function::kRelu2:
      return use([](float g) { return relu2(g); });
    default:
      return;
  }
}

// values[i] = act(values[i]), for experts with no gate. NaN propagates.
template <int kCount>
__device__ void activate(const Activation& activation, float (&values)[kCount]) {
  with_unary(activation.function, [&](auto act) {
    TILEMOE_UNROLL
    for (float& value : values) value = act(value);
  });
}

// gate[i] = act(gate[i]) × up[i], or another function of the two.
template <int kCount>
__device__ void activate(const Activation& activation, float (&gate)[kCount],
                         const float (&up)[kCount]) {
  const auto apply = [&](auto function) {
    TILEMOE_UNROLL
    for (int i = 0; i < kCount; ++i) gate[i] = function(gate[i], up[i]);
  };
  const float& limit = activation.limit;
  switch (activation.function) {
    case Function::kClampedSwiglu:
      return apply([&](float g, float u) { return clamped_swiglu(activation, g, u); });
    case Function::kSwigluLimit:
      return apply([&](float g, float u) { return silu(at_most(g, limit)) * within(u, limit); });
    case Function::kSwigluLimitAfter:
      return apply([&](float g, float u) { return at_most(silu(g), limit) * within(u, limit); });
    case Function::kSwigluSoftcap:
      return apply([gate_cap = SoftCap(activation.gate_cap), up_cap = SoftCap(activation.up_cap)](
                       float g, float u) { return gate_cap(g) * sigmoid(g) * up_cap(u); });
    default:
      return with_unary(activation.function,
                        [&](auto act) { apply([&](float g, float u) { return act(g) * u; }); });
  }
}

}  // namespace tilemoe::gemm
