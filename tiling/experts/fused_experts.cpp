// fused_experts, its forms by expert, from logits and for training, and linear, as an
// experts::Problem.
#include "generated/fused_experts.h"

#include "generated/fused_experts_by_expert.h"
#include "generated/fused_experts_by_expert_forward.h"
#include "generated/fused_experts_forward.h"
#include "generated/fused_topk_experts.h"
#include "generated/linear.h"
#include "tiling/compose.h"
#include "tiling/experts/forms.h"
#include "tiling/gemm/split_k.h"

namespace tilemoe {
namespace {

using namespace gemm;
using namespace experts::forms;
using experts::Problem;

// Adds x and y, which have `rows` for strides.
template <class Tensors, class Call>
Problem with_rows(Problem problem, const Call& call, Strides rows, Strides scales) {
  const ScaleBlock block = call.S > 1 ? kScaledByGroup : kScaledByRow;
  if (call.S <= 1) scales.column = 0;
  problem.x = Matrix::scaled(argument(&Tensors::x, call.Row, rows),
                             argument(&Tensors::x_scale, DType::kFloat32, scales),
                             call.has_x_scale ? block : kUnscaled);
  problem.out = Matrix::plain(argument(&Tensors::y, call.Out, rows));
  return problem;
}

constexpr Strides kScalesByToken{kRowStride, 0, kColumnStride};

template <class Tensors, class Call>
Problem forward_by_ids(const Call& call, Plan& plan) {
  Problem problem = by_ids<Tensors>(call, call.shuffled, plan);
  problem.max_workspace_bytes = call.max_workspace;
  return with_rows<Tensors>(problem, call, kByToken, kScalesByToken);
}

template <class Tensors, class Call>
Problem forward_by_expert(const Call& call, Plan& plan) {
  return with_rows<Tensors>(by_expert<Tensors>(call, call.shuffled, plan), call, kByRoute,
                            kByRoute);
}

template <class Tensors, class Call>
Problem saving_z(Problem problem, const Call& call) {
  if (call.saves_z != 0)
    problem.z = argument(&Tensors::z, call.Row, by_route(problem.choices, call.N));
  return problem;
}

// Training lacks the tall key, which saves no z.
Problem for_inference(Problem problem) {
  problem.lacked_key.reset();
  return problem;
}

// A composing op may give an address for each route. The route's row then goes there, with no
// weight and no sum, and y is not written.
Problem scattering(Problem problem, const Plan& plan) {
  if (const Value addresses = plan.definitions->unlisted()) {
    problem.summed = false;
    problem.second.scatters = true;
    problem.second.addresses = {addresses.offset};
  }
  return problem;
}

}  // namespace

void ops::fused_experts::tile(const Call& call, Plan& plan) {
  experts::tile(for_inference(scattering(forward_by_ids<Tensors>(call, plan), plan)), plan);
}

void ops::fused_experts_forward::tile(const Call& call, Plan& plan) {
  experts::tile(saving_z<Tensors>(forward_by_ids<Tensors>(call, plan), call), plan);
}

void ops::fused_topk_experts::tile(const Call& call, Plan& plan) {
  Problem problem =
      with_rows<Tensors>(by_token<Tensors>(call, false, plan), call, kByToken, kScalesByToken);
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
  experts::tile(for_inference(problem), plan);
}

void ops::fused_experts_by_expert::tile(const Call& call, Plan& plan) {
  experts::tile(for_inference(scattering(forward_by_expert<Tensors>(call, plan), plan)), plan);
}

void ops::fused_experts_by_expert_forward::tile(const Call& call, Plan& plan) {
  experts::tile(saving_z<Tensors>(forward_by_expert<Tensors>(call, plan), call), plan);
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
                  .bias = call.has_bias ? argument(&Tensors::bias, call.Bias, {0, 1}) : Operand{},
              },
          .out = Matrix::plain(argument(&Tensors::y, call.Out, kByToken)),
          .fits_hopper = call.fits_hopper != 0,
          .lacked_key = kHopperWide,  // It writes no float32.
          .max_cores = call.max_cores,
      },
      plan);
}

}  // namespace tilemoe
