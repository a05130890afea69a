// AITER's expert ops, as an experts::Problem.
#include "generated/fmoe.h"

#include "generated/fmoe_fp8_blockscale_g1u1.h"
#include "generated/fmoe_g1u1.h"
#include "generated/fmoe_g1u1_a16.h"
#include "generated/fmoe_g1u1_tkw1.h"
#include "generated/fmoe_int8_g1u0.h"
#include "generated/fmoe_int8_g1u0_a16.h"
#include "generated/moe_stage1_g1u1.h"
#include "tiling/experts/problem.h"

namespace tilemoe {
namespace {

using namespace gemm;
using experts::Problem;

constexpr Strides kTransposed{kColumnStride, 0, kRowStride};

template <class Tensors, class Member>
Operand floats(Member Tensors::* member, Strides strides) {
  return argument(member, DType::kFloat32, strides);
}

void add_scales(Matrix& matrix, const Operand& scales, ScaleBlock block) {
  matrix = Matrix::scaled(matrix.values, scales, block);
}

// The lists, the tokens, and a first GEMM that has no weights yet.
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
      .x = Matrix::plain(argument(&Tensors::input, input, kByToken)),
      .first =
          {
              .n = static_cast<int32_t>(call.I),
              .k = static_cast<int32_t>(call.D),
              .shuffled = call.shuffled,
              .gate = gate,
              .activation = {call.activation == Choice::kSilu   ? Function::kSilu
                             : call.activation == Choice::kGelu ? Function::kGelu
                                                                : Function::kGeluTanh},
          },
  };
}

// Both GEMMs, with those scales and smoothing factors that the op's definition has.
template <class Tensors, class Call>
Problem two_gemms(const Call& call, DType input, DType weight, Gate gate) {
  const int64_t rows = gate == Gate::kNone ? call.I : 2 * call.I;
  Problem problem = listed<Tensors>(call, call.block_size, input, gate);
  problem.first.b = Matrix::plain(argument(&Tensors::gate, weight, {rows * call.D, call.D}));
  problem.second = {
      .b = Matrix::plain(argument(&Tensors::down, weight, {call.D * call.I, call.I})),
      .n = problem.first.k,
      .k = problem.first.n,
      .shuffled = call.shuffled,
  };
  if constexpr (requires { &Tensors::fc1_scale; }) {
    add_scales(problem.first.b, floats(&Tensors::fc1_scale, {rows, 1, 0}), kScaledByRow);
    add_scales(problem.second.b, floats(&Tensors::fc2_scale, {call.D, 1, 0}), kScaledByRow);
  }
  if constexpr (requires { &Tensors::fc1_smooth_scale; })
    problem.x_smooth = floats(&Tensors::fc1_smooth_scale, {call.D, 1});
  if constexpr (requires { &Tensors::fc2_smooth_scale; })
    problem.first.smooth = floats(&Tensors::fc2_smooth_scale, {call.I, 1});
  const DType output = input == DType::kFloat16 ? input : DType::kBFloat16;
  problem.out = Matrix::plain(argument(&Tensors::y, output, kByToken));
  problem.summed = true;
  problem.fits_hopper = call.fits_hopper != 0;
  return problem;
}

// For an input that has a scale for each row. With `per_route`, route (t, j) has row j × T + t.
template <class Tensors, class Call>
Problem quantised_rows(const Call& call, DType dtype, Gate gate, bool per_route) {
  Problem problem = two_gemms<Tensors>(call, dtype, dtype, gate);
  const int64_t per_choice = per_route ? call.T : 0;
  problem.x = Matrix::scaled(argument(&Tensors::input, dtype, {call.D, per_choice * call.D}),
                             floats(&Tensors::input_scale, {1, per_choice, 0}), kScaledByRow);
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
  add_scales(problem.x, floats(&Tensors::input_scale, {1, 0, 0}), kScaledByRow);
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
  add_scales(problem.x, floats(&Tensors::input_scale, kTransposed), kScaledByGroup);
  add_scales(problem.first.b, floats(&Tensors::fc1_scale, block_strides(2 * call.I, call.D)),
             kScaledByBlock);
  add_scales(problem.second.b, floats(&Tensors::fc2_scale, block_strides(call.D, call.I)),
             kScaledByBlock);
  experts::tile(problem, plan);
}

void ops::moe_stage1_g1u1::tile(const Call& call, Plan& plan) {
  const bool blocks = call.blocks != 0;
  Problem problem = listed<Tensors>(call, call.block_m, call.Row, Gate::kHalves);
  GemmDesc& desc = problem.first;
  desc.b = Matrix::plain(argument(&Tensors::w1, call.Row, {call.N * call.D, call.D}));
  if (blocks) {
    add_scales(problem.x, floats(&Tensors::a1_scale, kTransposed), kScaledByGroup);
    add_scales(desc.b, floats(&Tensors::w1_scale, block_strides(call.N, call.D)), kScaledByBlock);
  } else {
    add_scales(problem.x, floats(&Tensors::a1_scale, {kColumnStride, 0, 0}), kScaledByRow);
    add_scales(desc.b, floats(&Tensors::w1_scale, {call.N, 1, 0}), kScaledByRow);
  }
  desc.weighted = call.has_sorted_weights;
  // With split-K the op gives the gates and the ups as they are, for the caller to activate.
  if (call.ksplit > 0) {
    desc.n *= 2;
    desc.gate = Gate::kNone;
    desc.activation = {};
    while (desc.split_bits < call.ksplit && 2 * desc.splits() <= k_blocks_in(desc.b_row_bytes()))
      ++desc.split_bits;
  }
  const int64_t groups = call.I / kGroupColumns;
  problem.out = Matrix::scaled(argument(&Tensors::y, call.Out, {call.topk * desc.n, desc.n}),
                               floats(&Tensors::y_scale, {call.topk * groups, groups}),
                               blocks && call.ksplit == 0 ? kScaledByGroup : kUnscaled);
  experts::tile(problem, plan);
}

}  // namespace tilemoe
