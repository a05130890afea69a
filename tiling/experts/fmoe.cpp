// AITER's expert ops, in the family's terms.
#include "generated/fmoe.h"

#include "generated/fmoe_fp8_blockscale_g1u1.h"
#include "generated/fmoe_g1u1.h"
#include "generated/fmoe_g1u1_a16.h"
#include "generated/fmoe_g1u1_tkw1.h"
#include "generated/fmoe_int8_g1u0.h"
#include "generated/fmoe_int8_g1u0_a16.h"
#include "generated/moe_stage1_g1u1.h"
#include "tiling/experts/launches.h"

namespace tilemoe {
namespace {

using namespace experts;

constexpr Strides kTransposed{kColumnStride, 0, kRowStride};

template <class Tensors, class Member>
Operand floats(Member Tensors::* member, Strides strides) {
  return argument(member, DType::kFloat32, strides);
}

// The lists, the tokens, and a first layer that has no weights yet.
template <class Tensors, class Call>
Problem listed(const Call& call, int64_t block_size, DType input, Gate gate) {
  using Choice = decltype(call.activation);
  return {
      .routing = {Source::kLists},
      .lists =
          {
              .routes = argument(&Tensors::sorted_token_ids, DType::kInt32, {1, 0}),
              .weights = floats(&Tensors::sorted_weights, {1, 0}),
              .experts = argument(&Tensors::sorted_expert_ids, DType::kInt32, {1, 0}),
              .length = argument(&Tensors::num_valid_ids, DType::kInt32, {1, 0}),
              .capacity = static_cast<int32_t>(call.P),
              .block_size = Divisor::of(block_size),
          },
      .tokens = call.T,
      .choices = call.topk,
      .experts = call.E,
      .expected_routes = call.T * call.topk,
      .x = {argument(&Tensors::input, input, kByToken)},
      .first =
          {
              .k = static_cast<int32_t>(call.D),
              .columns = static_cast<int32_t>(call.I),
              .gate = gate,
              .activation = {call.activation == Choice::kSilu   ? Function::kSilu
                             : call.activation == Choice::kGelu ? Function::kGelu
                                                                : Function::kGeluTanh},
              .shuffled = call.shuffled,
          },
  };
}

// An op that has no such scale in its definition has no such member.
template <class Tensors, class Call>
Problem two_gemms(const Call& call, DType input, DType weight, Gate gate) {
  const int64_t rows = gate == Gate::kNone ? call.I : 2 * call.I;
  Problem problem = listed<Tensors>(call, call.block_size, input, gate);
  problem.first.weights = argument(&Tensors::gate, weight, {rows * call.D, call.D});
  problem.second = {
      .weights = argument(&Tensors::down, weight, {call.D * call.I, call.I}),
      .k = problem.first.columns,
      .columns = problem.first.k,
      .shuffled = call.shuffled,
  };
  if constexpr (requires { &Tensors::fc1_scale; }) {
    problem.first.scales = floats(&Tensors::fc1_scale, {rows, 1, 0});
    problem.second.scales = floats(&Tensors::fc2_scale, {call.D, 1, 0});
  }
  if constexpr (requires { &Tensors::fc1_smooth_scale; })
    problem.x_smooth = floats(&Tensors::fc1_smooth_scale, {call.D, 1});
  if constexpr (requires { &Tensors::fc2_smooth_scale; })
    problem.first.smooth = floats(&Tensors::fc2_smooth_scale, {call.I, 1});
  problem.out = {argument(&Tensors::y, itemsize(input) == 2 ? input : DType::kBFloat16, kByToken)};
  problem.summed = true;
  return problem;
}

// With a row for each route, route (t, j) has row j × T + t.
template <class Tensors, class Call>
Problem quantised_rows(const Call& call, DType dtype, Gate gate, bool per_route) {
  Problem problem = two_gemms<Tensors>(call, dtype, dtype, gate);
  const int64_t per_choice = per_route ? call.T : 0;
  problem.x = {argument(&Tensors::input, dtype, {call.D, per_choice * call.D}),
               floats(&Tensors::input_scale, {1, per_choice, 0})};
  return problem;
}

Strides block_strides(int64_t rows, int64_t columns) {
  const int64_t across = ceil_div(columns, kGroupColumns);
  return {ceil_div(rows, kGroupColumns) * across, across};
}

}  // namespace

void ops::fmoe::tile(const Call& call, Plan& plan) {
  experts::tile(two_gemms<Tensors>(call, call.Row, call.Row, Gate::kNone), plan);
}

void ops::fmoe_int8_g1u0::tile(const Call& call, Plan& plan) {
  experts::tile(quantised_rows<Tensors>(call, DType::kInt8, Gate::kNone, true), plan);
}

void ops::fmoe_g1u1::tile(const Call& call, Plan& plan) {
  experts::tile(quantised_rows<Tensors>(call, call.Row, Gate::kHalves, call.has_fc2_smooth_scale),
                plan);
}

void ops::fmoe_g1u1_tkw1::tile(const Call& call, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, call.Row, call.Row, Gate::kHalves);
  problem.x.scales = floats(&Tensors::input_scale, {1, 0, 0});
  problem.first.weighted = true;
  experts::tile(problem, plan);
}

void ops::fmoe_int8_g1u0_a16::tile(const Call& call, Plan& plan) {
  experts::tile(two_gemms<Tensors>(call, DType::kBFloat16, DType::kInt8, Gate::kNone), plan);
}

void ops::fmoe_g1u1_a16::tile(const Call& call, Plan& plan) {
  experts::tile(two_gemms<Tensors>(call, DType::kBFloat16, call.Weight, Gate::kHalves), plan);
}

void ops::fmoe_fp8_blockscale_g1u1::tile(const Call& call, Plan& plan) {
  Problem problem = two_gemms<Tensors>(call, call.Row, call.Row, Gate::kHalves);
  problem.x.scales = floats(&Tensors::input_scale, kTransposed);
  problem.first.scales.strides = block_strides(2 * call.I, call.D);
  problem.second.scales.strides = block_strides(call.D, call.I);
  problem.first.block_scales = problem.second.block_scales = true;
  experts::tile(problem, plan);
}

void ops::moe_stage1_g1u1::tile(const Call& call, Plan& plan) {
  const bool blocks = call.blocks != 0;
  Problem problem = listed<Tensors>(call, call.block_m, call.Row, Gate::kHalves);
  problem.x.scales =
      floats(&Tensors::a1_scale, blocks ? kTransposed : Strides{kColumnStride, 0, 0});
  GemmDesc& desc = problem.first;
  desc.weights = argument(&Tensors::w1, call.Row, {call.N * call.D, call.D});
  desc.scales =
      floats(&Tensors::w1_scale, blocks ? block_strides(call.N, call.D) : Strides{call.N, 1, 0});
  desc.block_scales = blocks;
  desc.weighted = call.has_sorted_weights;
  if (call.ksplit > 0) {
    desc.columns *= 2;
    desc.gate = Gate::kNone;
    desc.activation = {};
    while (desc.split_bits < call.ksplit && 2 * desc.splits() <= desc.k_blocks()) ++desc.split_bits;
  }
  const int64_t groups = call.I / kGroupColumns;
  problem.out = {argument(&Tensors::y, call.Out, {call.topk * desc.columns, desc.columns}),
                 floats(&Tensors::y_scale, {call.topk * groups, groups})};
  experts::tile(problem, plan);
}

}  // namespace tilemoe
