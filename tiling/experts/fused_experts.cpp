// fused_experts, its forms by expert and from logits, and linear, in the family's terms.
#include "generated/fused_experts.h"

#include "generated/fused_experts_by_expert.h"
#include "generated/fused_topk_experts.h"
#include "generated/linear.h"
#include "tiling/experts/launches.h"
#include "tiling/gemm/split_k.h"

namespace tilemoe {
namespace {

using namespace experts;

template <class Choice>
Function function_of(Choice choice) {
  switch (choice) {
    case Choice::kSilu:
      return Function::kSilu;
    case Choice::kGelu:
      return Function::kGelu;
    case Choice::kGeluTanh:
      return Function::kGeluTanh;
    case Choice::kRelu2:
      return Function::kRelu2;
    default:
      return Function::kClampedSwiglu;
  }
}

// Of [E, rows, columns]. A single row or column serves all.
Strides scale_strides(int64_t rows, int64_t columns) {
  return {rows * columns, rows > 1 ? columns : 0, columns > 1 ? 1 : 0};
}

// What all forms have in common.
template <class Tensors, class Call>
Problem two_gemms(const Call& call, bool shuffled) {
  const auto hidden = static_cast<int32_t>(call.D);
  const auto intermediate = static_cast<int32_t>(call.I);
  const Gate gated = call.interleaved ? Gate::kInterleaved : Gate::kHalves;
  return {
      .experts = call.E,
      .first =
          {
              .weights = argument(&Tensors::w1, call.Weight, {call.N * call.D, call.D}),
              .scales =
                  argument(&Tensors::w1_scale, DType::kFloat32, scale_strides(call.N1, call.D1)),
              .bias = argument(&Tensors::w1_bias, call.Bias, {call.N, 1}),
              .k = hidden,
              .columns = intermediate,
              .gate = call.N == call.I ? Gate::kNone : gated,
              .activation = {function_of(call.activation), static_cast<float>(call.alpha),
                             static_cast<float>(call.limit)},
              .block_scales = call.w1_blocks != 0,
              .shuffled = shuffled,
          },
      .second =
          {
              .weights = argument(&Tensors::w2, call.Weight, {call.D * call.I, call.I}),
              .scales =
                  argument(&Tensors::w2_scale, DType::kFloat32, scale_strides(call.D2, call.I2)),
              .bias = argument(&Tensors::w2_bias, call.Bias, {call.D, 1}),
              .k = intermediate,
              .columns = hidden,
              .block_scales = call.w2_blocks != 0,
              .shuffled = shuffled,
          },
      .fits_hopper = call.fits_hopper != 0,
  };
}

constexpr Strides kByRoute{kRowStride, kColumnStride};

// And those that take a row for each token, and give one.
template <class Tensors, class Call>
Problem by_token(const Call& call, bool shuffled) {
  Problem problem = two_gemms<Tensors>(call, shuffled);
  problem.tokens = call.T;
  problem.x = {argument(&Tensors::x, call.Row, kByToken),
               argument(&Tensors::x_scale, DType::kFloat32,
                        {kRowStride, 0, call.S > 1 ? kColumnStride : 0})};
  problem.out = {argument(&Tensors::y, call.Out, kByToken)};
  problem.summed = true;
  return problem;
}

}  // namespace

void ops::fused_experts::tile(const Call& call, Plan& plan) {
  Problem problem = by_token<Tensors>(call, call.shuffled);
  problem.routing = {
      .source = Source::kIds,
      .ids = argument(&Tensors::topk_ids, call.Id, kByRoute),
      .weights = argument(&Tensors::topk_weights, call.Factor, kByRoute),
      .map = argument(&Tensors::expert_map, DType::kInt32, {1, 0}),
  };
  problem.choices = call.K;
  problem.global_experts = call.G;
  problem.expected_routes = call.expected_routes > 0
                                ? std::min(call.expected_routes, call.T * call.K)
                                : call.T * call.K * call.E / std::max(call.G, call.E);
  problem.first.weighted = call.weight_first;
  problem.max_workspace_bytes = call.max_workspace;
  experts::tile(problem, plan);
}

void ops::fused_topk_experts::tile(const Call& call, Plan& plan) {
  Problem problem = by_token<Tensors>(call, false);
  problem.routing = {Source::kLogits};
  problem.logits = {argument(&Tensors::logits, DType::kFloat32, kByToken),
                    argument(&Tensors::correction_bias, DType::kFloat32, {1, 0})};
  problem.router = {
      .tokens = call.T,
      .experts = call.E,
      .topk = call.topk,
      .groups = call.num_expert_group,
      .kept_groups = call.topk_group,
      .small_groups = call.small_groups != 0,
      .softmax = call.scoring_func == ScoringFunc::kSoftmax,
      .renormalize = call.renormalize,
      .scaling = call.routed_scaling_factor,
  };
  problem.choices = call.topk;
  problem.expected_routes = call.T * call.topk;
  experts::tile(problem, plan);
}

// A group of rows is a "token" whose choices are the rows.
void ops::fused_experts_by_expert::tile(const Call& call, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, call.shuffled);
  problem.routing = {
      .source = call.G == call.E ? Source::kPadded : Source::kPacked,
      .ids = argument(&Tensors::count, DType::kInt32, {1, 0}),
  };
  problem.tokens = call.C > 0 ? call.G : 0;
  problem.choices = call.C;
  problem.expected_routes =
      call.expected_rows > 0 ? std::min(call.expected_rows, call.G * call.C) : call.C;
  problem.x = {argument(&Tensors::x, call.Row, kByRoute),
               argument(&Tensors::x_scale, DType::kFloat32,
                        {kRowStride, kColumnStride, call.S > 1 ? 1 : 0})};
  problem.out = {argument(&Tensors::y, call.Out, kByRoute)};
  experts::tile(problem, plan);
}

void ops::linear::tile(const Call& call, Plan& plan) {
  if (split::tile(call, plan)) return;
  experts::tile(
      {
          .routing = {Source::kDense},
          .tokens = call.T,
          .expected_routes = call.T,
          .x = {argument(&Tensors::x, call.Row, {kRowStride, 0})},
          .first =
              {
                  .weights = argument(&Tensors::w, call.Row, {0, kRowStride}),
                  .bias = argument(&Tensors::bias, call.Bias, {0, 1}),
                  .k = static_cast<int32_t>(call.D),
                  .columns = static_cast<int32_t>(call.N),
              },
          .out = {argument(&Tensors::y, call.Out, {kRowStride, 0})},
      },
      plan);
}

}  // namespace tilemoe
