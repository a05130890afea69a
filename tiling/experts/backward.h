// The backward pass of an expert op. A call is those of these launches that its results need:
//
//   schedule   as in the forward pass
//   widen      w2, unless it is in 16 bits
//   GEMM       grad_y by w2, which gives each route's grad_h without its weight
//   widen      w1, likewise
//   GEMM       x by w1, which gives z, unless the forward pass saved that
//   activate   backwards: grad_z, the gradients of the routes' weights, and h again
//   GEMM       grad_z by w1, and a row of grad_x for each route
//   sum        each token's rows of grad_x, in the order of its choices
//   GEMMs      grad_z ⊗ x and grad_y ⊗ h over each expert's routes; see gemm/weight_gradient.h
//   sums       of grad_z and of grad_y over each expert's routes, for the biases
//
// For plain SwiGLU on Hopper's wide key, the GEMM of grad_y comes after that of x and activates as
// well. The launch after it then only finishes the gradients of the routes' weights. grad_z and h
// are sorted there, so TMA loads them, and the GEMM of grad_z ⊗ x has a warp to spare for the sum.
//
// The route's weight is folded into grad_z and h, so the rows of the forward's second GEMM are not
// needed, and the GEMMs are the forward's own kernels on a transposed B.
#pragma once

#include "tiling/experts/problem.h"
#include "tiling/gemm/weight_gradient.h"

namespace tilemoe::experts {

// Those that are not wanted are absent.
struct Gradients {
  gemm::Operand x;
  gemm::Operand w1;
  gemm::Operand w2;
  gemm::Operand route_weights;
  gemm::Operand w1_bias;
  gemm::Operand w2_bias;
  gemm::Operand z;
  gemm::Operand h;  // No gradient, but what that of w2 is made from.
};

// `problem.out` is the gradient of the forward's result.
void tile_backward(const Problem& problem, const Gradients& wanted, Plan& plan);

// For a dense problem of one GEMM, with no activation. Its gradients are x, w1 and w1_bias.
void tile_linear_backward(const Problem& problem, const Gradients& wanted, Plan& plan);

// One weight gradient alone. Of `problem` it takes the routes, and what chooses a key.
void tile_weight_gradient(const Problem& problem, const gemm::WeightGradientDesc& desc, Plan& plan);

}  // namespace tilemoe::experts
