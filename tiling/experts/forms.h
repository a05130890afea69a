// The forms of fused_experts as a Problem, for their forward and their backward ops alike. Those
// name their arguments the same. x and the result are left to each op.
#pragma once

#include <algorithm>

#include "tiling/experts/activation.h"
#include "tiling/experts/packing.h"
#include "tiling/experts/problem.h"

namespace tilemoe::experts::forms {

using namespace gemm;

inline Strides weight_strides(int64_t rows, int64_t columns, bool transposed) {
  return transposed ? Strides{rows * columns, 1, rows} : Strides{rows * columns, columns, 1};
}

// The strides of scales [E, rows, columns]. A single row or column is broadcast.
inline Strides scale_strides(int64_t rows, int64_t columns) {
  return {rows * columns, rows > 1 ? columns : 0, columns > 1 ? 1 : 0};
}

inline ScaleBlock weight_scales(bool given, bool by_block, int64_t rows, int64_t columns) {
  if (!given) return kUnscaled;
  return by_block ? ScaleBlock{static_cast<int32_t>(rows), static_cast<int32_t>(columns)}
                  : kScaledByRow;
}

// The two GEMMs, which all forms have in common.
template <class Tensors, class Call>
Problem two_gemms(const Call& call, bool shuffled, Plan& plan) {
  const auto hidden = static_cast<int32_t>(call.D);
  const auto intermediate = static_cast<int32_t>(call.I);
  const Gate gated = call.interleaved ? Gate::kInterleaved : Gate::kHalves;
  const Packing packing = packing_of(call);
  Matrix w1 = Matrix::scaled(
      argument(&Tensors::w1, call.Weight, weight_strides(call.N, call.Dw, call.w1_transposed)),
      argument(&Tensors::w1_scale, DType::kFloat32, scale_strides(call.N1, call.D1)),
      weight_scales(call.has_w1_scale, call.w1_blocks, call.w1_block_rows, call.w1_block_columns));
  Matrix w2 = Matrix::scaled(
      argument(&Tensors::w2, call.Weight, weight_strides(call.D, call.Iw, call.w2_transposed)),
      argument(&Tensors::w2_scale, DType::kFloat32, scale_strides(call.D2, call.I2)),
      weight_scales(call.has_w2_scale, call.w2_blocks, call.w2_block_rows, call.w2_block_columns));
  if (packing.packed()) w1.format = w2.format = Format::of(call.Row);
  return {
      .experts = call.E,
      .first =
          {
              .b = w1,
              .n = intermediate,
              .k = hidden,
              .shuffled = shuffled,
              .transposed = call.w1_transposed,
              .packing = packing,
              .bias = call.has_w1_bias ? argument(&Tensors::w1_bias, call.Bias, {call.N, 1})
                                       : Operand{},
              .gate = call.N == call.I ? Gate::kNone : gated,
              .activation = activation_of(call, plan),
          },
      .second =
          {
              .b = w2,
              .n = hidden,
              .k = intermediate,
              .shuffled = shuffled,
              .transposed = call.w2_transposed,
              .packing = packing,
              .bias = call.has_w2_bias ? argument(&Tensors::w2_bias, call.Bias, {call.D, 1})
                                       : Operand{},
          },
      .fits_hopper = call.fits_hopper != 0,
      .max_cores = call.max_cores,
  };
}

inline constexpr Strides kByRoute{kRowStride, kColumnStride};

// A contiguous tensor of [tokens, choices, columns].
constexpr Strides by_route(int64_t choices, int64_t columns) {
  return {choices * columns, columns};
}

// The two forms that take a row for each token, and give one.
template <class Tensors, class Call>
Problem by_token(const Call& call, bool shuffled, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, shuffled, plan);
  problem.tokens = call.T;
  problem.summed = true;
  problem.routing.map = argument(&Tensors::expert_map, DType::kInt32, {1, 0});
  problem.global_experts = call.G;
  problem.identity_experts = call.identity_experts;
  problem.first.weighted = call.weight_first;
  return problem;
}

template <class Tensors, class Call>
Problem by_ids(const Call& call, bool shuffled, Plan& plan) {
  Problem problem = by_token<Tensors>(call, shuffled, plan);
  problem.routing.source = Source::kIds;
  problem.routing.ids = argument(&Tensors::topk_ids, call.Id, kByRoute);
  problem.routing.weights = argument(&Tensors::topk_weights, call.Factor, kByRoute);
  problem.choices = call.K;
  problem.expected_routes = call.expected_routes > 0
                                ? std::min(call.expected_routes, call.T * call.K)
                                : call.T * call.K * call.E / std::max(call.G, call.E);
  return problem;
}

// The schedule takes each of x's G groups for a token, and its C rows for that token's choices.
template <class Tensors, class Call>
Problem by_expert(const Call& call, bool shuffled, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, shuffled, plan);
  problem.routing = {
      .source = call.G == call.E ? Source::kPadded : Source::kPacked,
      .ids = argument(&Tensors::count, DType::kInt32, {1, 0}),
      .weights = argument(&Tensors::row_weights, call.Factor, kByRoute),
  };
  problem.second.weighted = call.has_row_weights;
  problem.tokens = call.C > 0 ? call.G : 0;
  problem.choices = call.C;
  problem.expected_routes =
      call.expected_rows > 0 ? std::min(call.expected_rows, call.G * call.C) : call.C;
  return problem;
}

}  // namespace tilemoe::experts::forms
