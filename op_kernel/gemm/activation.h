// The epilogue's activation functions.
#pragma once

#include "op_kernel/platform/math.h"
#include "tiling/gemm/desc.h"

namespace tilemoe::gemm {

// gate[i] = act(gate[i]) × up[i]. NaN propagates.
template <int kCount>
__device__ void activate(const Activation& activation, float (&gate)[kCount],
                         const float (&up)[kCount]) {
  const auto apply = [&](auto function) {
    TILEMOE_UNROLL
    for (int i = 0; i < kCount; ++i) gate[i] = function(gate[i], up[i]);
  };
  switch (activation.function) {
    case Function::kNone:
      return;
    case Function::kSilu:
      return apply([](float g, float u) { return g * sigmoid(g) * u; });
    case Function::kGelu:
      return apply(
          [](float g, float u) { return g * fmaf(erff(g * 0.70710678F), 0.5F, 0.5F) * u; });
    case Function::kGeluTanh:  // (1 + tanh(v)) / 2 is sigmoid(2v).
      return apply([](float g, float u) {
        return g * sigmoid(g * fmaf(g * g, 0.07135482F, 1.59576912F)) * u;
      });
    case Function::kRelu2:
      return apply([](float g, float u) { return (g < 0 ? 0 : g * g) * u; });
    case Function::kClampedSwiglu:
      return apply([alpha = activation.alpha, limit = activation.limit](float g, float u) {
        g = g > limit ? limit : g;
        u = fabsf(u) > limit ? copysignf(limit, u) : u;
        return g * sigmoid(alpha * g) * (u + 1);
      });
  }
}

}  // namespace tilemoe::gemm
