#include "tiling/layer/routes.h"

#include <algorithm>
#include <cmath>

#include "tiling/layer/experts.h"

namespace tilemoe::ops::moe_layer {
namespace {

Value product(Composer& c, const Call& call, const Value& x, const Value& w, const Value& bias) {
  return c.call("linear", {{"x", x}, {"w", w}, {"bias", bias}},
                {{"out_dtype", "float32"},
                 {"invariant", call.invariant},
                 {"max_cores", cores_of(c.plan(), call)}})["y"];
}

Value logits_of(Composer& c, const Call& call) {
  Value x = c.argument(kX);
  if (call.has_router_scale) {
    const double factor = std::pow(static_cast<double>(call.H), -0.5);
    x = c.call("rms_norm", {{"x", x}, {"scale", c.argument(kRouterScale)}},
               {{"epsilon", call.router_norm}, {"factor", factor}})["y"];
  }
  return blaming("the router",
                 [&] { return product(c, call, x, c.argument(kRouter), c.argument(kRouterBias)); });
}

NamedValues padding_of(const Composer& c) {
  return {{"padding", c.argument(kPadding)}, {"num_tokens", c.argument(kNumTokens)}};
}

Routes as_routes(const Outputs& top) { return {top["topk_weights"], top["topk_ids"]}; }

}  // namespace

Launch launch_for(Stage stage, int64_t items, const Platform& platform) {
  const int32_t threads = std::min(kRouteThreads, platform.max_threads);
  return {stage, platform.blocks_for(ceil_div(items, threads), 8), threads};
}

Routes Routes::of_tokens(int64_t first, int64_t count) const {
  return {weights.narrow(0, first, count), ids.narrow(0, first, count)};
}

Routes find_routes(Composer& c, const Call& call) {
  if (!call.has_router) return {c.argument(kTopkWeights), c.argument(kTopkIds)};
  const NamedValues tensors{{"logits", logits_of(c, call)},
                            {"correction_bias", c.argument(kCorrectionBias)},
                            {"expert_scale", c.argument(kExpertScale)},
                            {"given_ids", c.argument(kGivenIds)},
                            {"token_ids", c.argument(kTokenIds)}};
  return as_routes(c.call("topk_route", padding_of(c) | tensors,
                          {{"topk", call.topk},
                           {"renormalize", call.renormalize},
                           {"scoring_func", call.scoring_func},
                           {"num_expert_group", call.num_expert_group},
                           {"topk_group", call.topk_group},
                           {"routed_scaling_factor", call.routed_scaling_factor},
                           {"group_best", call.group_best},
                           {"bias_on_logits", call.bias_on_logits},
                           {"logit_cap", call.logit_cap}}));
}

Routes split_routes(Composer& c, const Call& call, const Routes& routes) {
  const auto by_route = [&](DType dtype) { return c.scratch(dtype, {call.T, call.choices}); };
  Routes split = call.has_router ? routes : Routes{by_route(DType::kFloat32), by_route(call.Id)};
  split.slots = by_route(DType::kInt32);
  split.identity_slots = by_route(DType::kInt32);
  Plan& plan = c.plan();
  plan.make_tiling<SplitRoutesTiling>() = {
      .routes = static_cast<int32_t>(call.T * call.choices),
      .topk = Divisor::of(call.choices),
      .experts = static_cast<int32_t>(call.all_experts),
      .identity_experts = static_cast<int32_t>(call.identity_experts),
      .per_rank = Divisor::of(call.per_rank),
      .failed = plan.group == nullptr ? RankSet{} : plan.group->failed,
      .given = !call.has_router,
      .wide_ids = split.ids.dtype == DType::kInt64,
      .given_weights = call.Factor,
      .weights = {split.weights.offset},
      .ids = {split.ids.offset},
      .identity_slots = {split.identity_slots.offset},
      .slots = {split.slots.offset},
  };
  plan.launches.push_back(launch_for(kSplitRoutes, call.T * call.choices, plan.platform));
  return split;
}

Routes unit_routes(Composer& c, const Call& call, double weight) {
  const auto by_token = [&](DType dtype) { return c.scratch(dtype, {call.T, 1}); };
  const Routes unit{by_token(DType::kFloat32), by_token(DType::kInt32), by_token(DType::kInt32)};
  c.plan().make_tiling<UnitRoutesTiling>() = {
      .tokens = static_cast<int32_t>(call.T),
      .weight = static_cast<float>(weight),
      .weights = {unit.weights.offset},
      .ids = {unit.ids.offset},
      .rows = {unit.slots.offset},
  };
  c.plan().launches.push_back(launch_for(kUnitRoutes, call.T, c.plan().platform));
  return unit;
}

Routes routes_to_shared(Composer& c, const Call& call) {
  if (!call.has_shared_gate) return unit_routes(c, call, call.shared_scale);
  const Value logit = product(c, call, c.argument(kX), c.argument(kSharedGate), {});
  const NamedAttrs sigmoid{
      {"topk", 1}, {"scoring_func", "sigmoid"}, {"routed_scaling_factor", call.shared_scale}};
  return as_routes(c.call("topk_route", padding_of(c) | NamedValues{{"logits", logit}}, sigmoid));
}

}  // namespace tilemoe::ops::moe_layer
