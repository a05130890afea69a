// The backward ops of fused_experts, of its form by expert and of linear, as an experts::Problem.
#include "generated/fused_experts_backward.h"

#include "generated/experts_weight_gradient.h"
#include "generated/fused_experts_by_expert_backward.h"
#include "generated/linear_backward.h"
#include "tiling/experts/backward.h"
#include "tiling/experts/forms.h"

namespace tilemoe {
namespace {

using namespace gemm;
using namespace experts::forms;
using experts::Gradients;
using experts::Problem;

template <class Member>
Operand argument_if(bool present, Member member, DType dtype, Strides strides) {
  return present ? argument(member, dtype, strides) : Operand{};
}

// What the two forms share. x and grad_y have `rows` for strides, and grad_x `grad_x`.
template <class Tensors, class Call>
void tile_form(const Call& call, Problem problem, Strides rows, Strides grad_x,
               const Operand& grad_route_weights, Plan& plan) {
  const int64_t choices = problem.choices;
  problem.x = Matrix::plain(argument(&Tensors::x, call.Row, rows));
  problem.out = Matrix::plain(argument(&Tensors::grad_y, call.Row, rows));
  problem.z = argument_if(call.has_z, &Tensors::z, call.Row, by_route(choices, call.N));
  const Gradients wanted{
      .x = argument_if(call.wants_x, &Tensors::grad_x, call.Row, grad_x),
      .w1 = argument_if(call.wants_w1, &Tensors::grad_w1, call.Row, {call.N * call.D, call.D}),
      .w2 = argument_if(call.wants_w2, &Tensors::grad_w2, call.Row, {call.D * call.I, call.I}),
      .route_weights = grad_route_weights,
      .w1_bias =
          argument_if(call.wants_w1_bias, &Tensors::grad_w1_bias, DType::kFloat32, {call.N, 0}),
      .w2_bias =
          argument_if(call.wants_w2_bias, &Tensors::grad_w2_bias, DType::kFloat32, {call.D, 0}),
      .z = argument_if(call.wants_operands, &Tensors::grad_z, call.Row, by_route(choices, call.N)),
      .h = argument_if(call.wants_operands, &Tensors::h, call.Row, by_route(choices, call.I)),
  };
  experts::tile_backward(problem, wanted, plan);
}

}  // namespace

void ops::fused_experts_backward::tile(const Call& call, Plan& plan) {
  tile_form<Tensors>(call, by_ids<Tensors>(call, false, plan), kByToken, {call.D, 0},
                     argument_if(call.wants_topk_weights, &Tensors::grad_topk_weights,
                                 DType::kFloat32, by_route(call.K, 1)),
                     plan);
}

void ops::fused_experts_by_expert_backward::tile(const Call& call, Plan& plan) {
  tile_form<Tensors>(call, by_expert<Tensors>(call, false, plan), kByRoute,
                     by_route(call.C, call.D),
                     argument_if(call.wants_row_weights, &Tensors::grad_row_weights,
                                 DType::kFloat32, by_route(call.C, 1)),
                     plan);
}

void ops::linear_backward::tile(const Call& call, Plan& plan) {
  experts::tile_linear_backward(
      {
          .routing = {Source::kDense},
          .tokens = call.T,
          .expected_routes = call.T,
          .x = Matrix::plain(argument(&Tensors::x, call.Row, kByToken)),
          .first =
              {
                  .b = Matrix::plain(argument(&Tensors::w, call.Weight, {0, kRowStride})),
                  .n = static_cast<int32_t>(call.N),
                  .k = static_cast<int32_t>(call.D),
              },
          .out = Matrix::plain(argument(&Tensors::grad_y, call.Gradient, kByToken)),
      },
      {
          .x = argument_if(call.wants_x, &Tensors::grad_x, call.Row, {call.D, 0}),
          .w1 = argument_if(call.wants_w, &Tensors::grad_w, call.Weight, {0, call.D}),
          .w1_bias = argument_if(call.wants_bias, &Tensors::grad_bias, DType::kFloat32, {0, 0}),
      },
      plan);
}

void ops::experts_weight_gradient::tile(const Call& call, Plan& plan) {
  const Source by_counts = call.T == call.num_experts ? Source::kPadded : Source::kPacked;
  const Routing routing =
      call.has_count ? Routing{by_counts, argument(&Tensors::count, DType::kInt32, {1, 0})}
                     : Routing{.source = Source::kIds,
                               .ids = argument(&Tensors::topk_ids, call.Id, kByRoute),
                               .map = argument(&Tensors::expert_map, DType::kInt32, {1, 0})};
  const Strides matrices{call.M * call.N, call.N};
  experts::tile_weight_gradient(
      {
          .routing = routing,
          .tokens = call.T,
          .choices = call.K,
          .experts = call.num_experts,
          .global_experts = call.G,
          .fits_hopper = call.fits_hopper != 0,
          .max_cores = call.max_cores,
      },
      {
          .a = argument(&Tensors::grad_out, call.Row, call.Kg > 1 ? kByRoute : kByToken),
          .b = argument(&Tensors::x, call.Row, call.Kx > 1 ? kByRoute : kByToken),
          .d = call.has_into ? argument(&Tensors::into, DType::kFloat32, matrices)
                             : argument(&Tensors::grad_w, call.Row, matrices),
          .m = static_cast<int32_t>(call.M),
          .n = static_cast<int32_t>(call.N),
          .accumulates = call.has_into,
      },
      plan);
}

}  // namespace tilemoe
