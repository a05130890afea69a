// The derivatives of activation.h's functions. Each of those is a function of the gate times one of
// the up, so a value and a slope of each factor give both partial derivatives.
#pragma once

#include "op_kernel/gemm/activation.h"
#include "op_kernel/platform/loops.h"
#include "op_kernel/vectors.h"

namespace tilemoe::gemm {

// Where an activation's slopes jump to zero: above `gate`, and outside ±`up`.
class Clamps {
 public:
  __device__ explicit Clamps(const Activation& activation) {
    const Function function = activation.function;
    const float limit = activation.limit;
    if (function != Function::kClampedSwiglu && function != Function::kSwigluLimit &&
        function != Function::kSwigluLimitAfter)
      return;
    gate_ = up_ = limit;
    if (function != Function::kSwigluLimitAfter || limit > FLT_MAX) return;
    // Newton's method for silu(g) = limit, which is g = limit × (1 + e^-g).
    for ([[maybe_unused]] const int step : one_by_one(4)) {
      const float excess = limit * fast_exp(-gate_);
      gate_ = fmaf(limit - gate_ + excess, fast_reciprocal(1 + excess), gate_);
    }
  }

  __device__ bool any() const { return gate_ <= FLT_MAX; }
  __device__ bool holds(bool is_up, float v) const { return is_up ? fabsf(v) > up_ : v > gate_; }

  // Rounding `v` to `bits` of a 16-bit dtype may take it across a limit, and give it a wholly wrong
  // slope. This then returns its other neighbour. The activation takes `v` times `weight`.
  __device__ uint32_t mended(DType dtype, bool is_up, uint32_t bits, float v, float weight) const {
    const float rounded = to_float(dtype, bits);
    if (holds(is_up, rounded * weight) == holds(is_up, v * weight)) return bits;
    return fabsf(v) > fabsf(rounded) ? bits + 1 : bits - 1;
  }

  // The same for a packed pair.
  __device__ uint32_t mended(DType dtype, bool is_up, uint32_t pair, float low, float high,
                             float weight) const {
    return mended(dtype, is_up, pair & 0xffff, low, weight) |
           mended(dtype, is_up, pair >> 16, high, weight) << 16;
  }

 private:
  __device__ static float to_float(DType dtype, uint32_t bits) {
    const auto half = static_cast<uint16_t>(bits);
    return dtype == DType::kFloat16 ? tilemoe::to_float(Half{half})
                                    : tilemoe::to_float(BFloat16{half});
  }

  float gate_ = INFINITY;
  float up_ = INFINITY;
};

struct Tangent {
  float value;
  float slope;
};

// v × sigmoid(inner), where `inner` has that slope in v.
__device__ inline Tangent gated_tangent(float v, float inner, float inner_slope) {
  const float s = sigmoid(inner);
  return {v * s, fmaf(v * s * (1 - s), inner_slope, s)};
}

__device__ inline Tangent capped_tangent(float v, float cap) {
  const float capped = SoftCap(cap)(v);
  const float share = cap > 0 ? capped * fast_reciprocal(cap) : 0;
  return {capped, fmaf(-share, share, 1)};
}

struct Partials {
  Float32x8 h;
  Float32x8 by_gate;
  Float32x8 by_up;
};

// For experts with no gate, `up` is 1.
__device__ inline Partials differentiate(const Activation& activation, const Clamps& clamps,
                                         const Float32x8& gate, const Float32x8& up) {
  Partials partials;
  const auto apply = [&](auto of_gate, auto of_up) {
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const Tangent g = of_gate(gate.values[i]);
      const Tangent u = of_up(up.values[i]);
      partials.h.values[i] = g.value * u.value;
      partials.by_gate.values[i] = g.slope * u.value;
      partials.by_up.values[i] = g.value * u.slope;
    }
  };
  const auto plain = [](float u) { return Tangent{u, 1}; };
  const float limit = activation.limit;
  switch (const Function function = activation.function) {
    case Function::kSilu:
      apply([](float g) { return gated_tangent(g, g, 1); }, plain);
      break;
    case Function::kGelu:
      apply(
          [](float g) {
            const float share = fmaf(erff(g * 0.70710678F), 0.5F, 0.5F);
            return Tangent{g * share, fmaf(g * 0.39894228F, fast_exp(-0.5F * g * g), share)};
          },
          plain);
      break;
    case Function::kGeluTanh:
      apply(
          [](float g) {
            return gated_tangent(g, g * fmaf(g * g, 0.07135482F, 1.59576912F),
                                 fmaf(g * g, 3 * 0.07135482F, 1.59576912F));
          },
          plain);
      break;
    case Function::kRelu2:
      apply([](float g) { return g < 0 ? Tangent{0, 0} : Tangent{g * g, 2 * g}; }, plain);
      break;
    case Function::kSwigluSoftcap:
      apply(
          [&](float g) {
            const Tangent capped = capped_tangent(g, activation.gate_cap);
            const float s = sigmoid(g);
            return Tangent{capped.value * s, s * fmaf(capped.value, 1 - s, capped.slope)};
          },
          [&](float u) { return capped_tangent(u, activation.up_cap); });
      break;
    default: {
      const bool clamped_swiglu = function == Function::kClampedSwiglu;
      const float alpha = clamped_swiglu ? activation.alpha : 1;
      const float top =
          function == Function::kSwigluLimitAfter ? limit : limit * sigmoid(alpha * limit);
      const float shift = clamped_swiglu ? 1 : 0;
      apply(
          [&](float g) {
            return clamps.holds(false, g) ? Tangent{top, 0} : gated_tangent(g, alpha * g, alpha);
          },
          [&](float u) {
            return clamps.holds(true, u) ? Tangent{copysignf(limit, u) + shift, 0}
                                         : Tangent{u + shift, 1};
          });
    }
  }
  return partials;
}

}  // namespace tilemoe::gemm
