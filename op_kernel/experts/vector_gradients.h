// The activation's backward on one vector of a route's columns.
#pragma once

#include "op_kernel/gemm/activation_backward.h"
#include "tiling/experts/training.h"

namespace tilemoe::experts {

struct GatesAndUps {
  Float32x8 gate;
  Float32x8 up;  // 1 with no gate.

  __device__ GatesAndUps times(float factor, gemm::Gate kind) const {
    return {gate.times(factor), kind == gemm::Gate::kNone ? up : up.times(factor)};
  }
};

struct VectorGradients {
  GatesAndUps grad_z;
  Float32x8 h;  // As ActivateBackwardTiling has it.
  float share;  // Of the gradient of the route's weight.

  // With a weight p on the result, grad_z is p × grad_h × the slopes, and p's gradient is
  // ⟨grad_h, h⟩. With p on z, grad_z is the same, and p's gradient is ⟨grad_h × the slopes, z⟩.
  __device__ static VectorGradients of(const ActivationDesc& desc, const gemm::Clamps& clamps,
                                       const GatesAndUps& z, const Float32x8& grad_h,
                                       float weight) {
    const GatesAndUps taken = z.times(desc.weighted ? weight : 1, desc.gate);
    const gemm::Partials partials = differentiate(desc.activation, clamps, taken.gate, taken.up);
    const GatesAndUps grad{grad_h.times(partials.by_gate), grad_h.times(partials.by_up)};
    const GatesAndUps grad_z = grad.times(weight, desc.gate);
    if (!desc.weighted) return {grad_z, partials.h.times(weight), grad_h.dot(partials.h)};
    return {grad_z, partials.h,
            grad.gate.dot(z.gate) + (desc.gate == gemm::Gate::kNone ? 0 : grad.up.dot(z.up))};
  }
};

}  // namespace tilemoe::experts
