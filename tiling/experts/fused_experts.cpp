// fused_experts, its forms by expert and from logits, and linear, as an experts::Problem.
#include "generated/fused_experts.h"

#include "generated/fused_experts_by_expert.h"
#include "generated/fused_topk_experts.h"
#include "generated/linear.h"
#include "tiling/experts/activation.h"
#include "tiling/experts/packing.h"
#include "tiling/experts/problem.h"
#include "tiling/gemm/split_k.h"

namespace tilemoe {
namespace {

using namespace gemm;
using experts::Problem;

Strides weight_strides(int64_t rows, int64_t columns, bool transposed) {
  return transposed ? Strides{rows * columns, 1, rows} : Strides{rows * columns, columns, 1};
}

// The strides of scales [E, rows, columns]. A single row or column is broadcast.
Strides scale_strides(int64_t rows, int64_t columns) {
  return {rows * columns, rows > 1 ? columns : 0, columns > 1 ? 1 : 0};
}

ScaleBlock weight_scales(bool given, bool by_block, int64_t rows, int64_t columns) {
  if (!given) return kUnscaled;
  return by_block ? ScaleBlock{static_cast<int32_t>(rows), static_cast<int32_t>(columns)}
                  : kScaledByRow;
}

template <class Call>
ScaleBlock x_scales(const Call& call) {
  if (!call.has_x_scale) return kUnscaled;
  return call.S > 1 ? kScaledByGroup : kScaledByRow;
}

// The two GEMMs, which all three forms have in common.
template <class Tensors, class Call>
Problem two_gemms(const Call& call, bool shuffled, Plan& plan) {
  const auto hidden = static_cast<int32_t>(call.D);
  const auto intermediate = static_cast<int32_t>(call.I);
  const Gate gated = call.interleaved ? Gate::kInterleaved : Gate::kHalves;
  const Packing packing = experts::packing_of(call);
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
              .bias = argument(&Tensors::w1_bias, call.Bias, {call.N, 1}),
              .gate = call.N == call.I ? Gate::kNone : gated,
              .activation = experts::activation_of(call, plan),
          },
      .second =
          {
              .b = w2,
              .n = hidden,
              .k = intermediate,
              .shuffled = shuffled,
              .transposed = call.w2_transposed,
              .packing = packing,
              .bias = argument(&Tensors::w2_bias, call.Bias, {call.D, 1}),
          },
      .fits_hopper = call.fits_hopper != 0,
      .max_cores = call.max_cores,
  };
}

constexpr Strides kByRoute{kRowStride, kColumnStride};

// The two forms that take a row for each token, and give one.
template <class Tensors, class Call>
Problem by_token(const Call& call, bool shuffled, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, shuffled, plan);
  problem.tokens = call.T;
  problem.x = Matrix::scaled(
      argument(&Tensors::x, call.Row, kByToken),
      argument(&Tensors::x_scale, DType::kFloat32, {kRowStride, 0, call.S > 1 ? kColumnStride : 0}),
      x_scales(call));
  problem.out = Matrix::plain(argument(&Tensors::y, call.Out, kByToken));
  problem.summed = true;
  problem.routing.map = argument(&Tensors::expert_map, DType::kInt32, {1, 0});
  problem.global_experts = call.G;
  problem.identity_experts = call.identity_experts;
  problem.first.weighted = call.weight_first;
  return problem;
}

}  // namespace

void ops::fused_experts::tile(const Call& call, Plan& plan) {
  Problem problem = by_token<Tensors>(call, call.shuffled, plan);
  problem.routing.source = Source::kIds;
  problem.routing.ids = argument(&Tensors::topk_ids, call.Id, kByRoute);
  problem.routing.weights = argument(&Tensors::topk_weights, call.Factor, kByRoute);
  problem.choices = call.K;
  problem.expected_routes = call.expected_routes > 0
                                ? std::min(call.expected_routes, call.T * call.K)
                                : call.T * call.K * call.E / std::max(call.G, call.E);
  problem.max_workspace_bytes = call.max_workspace;
  experts::tile(problem, plan);
}

void ops::fused_topk_experts::tile(const Call& call, Plan& plan) {
  Problem problem = by_token<Tensors>(call, false, plan);
  problem.routing.source = Source::kLogits;
  problem.logits = {
      .values = argument(&Tensors::logits, call.Logit, kByToken),
      .bias = argument(&Tensors::correction_bias, DType::kFloat32, {1, 0}),
      .expert_scale = argument(&Tensors::expert_scale, DType::kFloat32, {1, 0}),
      .given_ids = argument(&Tensors::given_ids, call.Given, kByRoute),
      .token_ids = argument(&Tensors::token_ids, call.Token, {1, 0}),
      .padding = argument(&Tensors::padding, DType::kBool, {1, 0}),
      .num_tokens = argument(&Tensors::num_tokens, DType::kInt32, {1, 0}),
  };
  problem.router = router::general_problem(call);
  problem.router.general = call.general_router != 0 || call.logit_cap != 0;
  problem.choices = call.topk;
  problem.expected_routes = call.T * call.topk * call.E / call.R;
  experts::tile(problem, plan);
}

// The schedule takes each of x's G groups for a token, and its C rows for that token's choices.
void ops::fused_experts_by_expert::tile(const Call& call, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, call.shuffled, plan);
  problem.routing = {
      .source = call.G == call.E ? Source::kPadded : Source::kPacked,
      .ids = argument(&Tensors::count, DType::kInt32, {1, 0}),
  };
  problem.tokens = call.C > 0 ? call.G : 0;
  problem.choices = call.C;
  problem.expected_routes =
      call.expected_rows > 0 ? std::min(call.expected_rows, call.G * call.C) : call.C;
  problem.x = Matrix::scaled(
      argument(&Tensors::x, call.Row, kByRoute),
      argument(&Tensors::x_scale, DType::kFloat32, {kRowStride, kColumnStride, call.S > 1 ? 1 : 0}),
      x_scales(call));
  problem.out = Matrix::plain(argument(&Tensors::y, call.Out, kByRoute));
  experts::tile(problem, plan);
}

void ops::linear::tile(const Call& call, Plan& plan) {
  if (split_k::tile(call, plan)) return;
  experts::tile(
      {
          .routing = {Source::kDense},
          .tokens = call.T,
          .expected_routes = call.T,
          .x = Matrix::plain(argument(&Tensors::x, call.Row, kByToken)),
          .first =
              {
                  .b = Matrix::plain(argument(&Tensors::w, call.Row, {0, kRowStride})),
                  .n = static_cast<int32_t>(call.N),
                  .k = static_cast<int32_t>(call.D),
                  .bias = argument(&Tensors::bias, call.Bias, {0, 1}),
              },
          .out = Matrix::plain(argument(&Tensors::y, call.Out, kByToken)),
      },
      plan);
}

}  // namespace tilemoe
