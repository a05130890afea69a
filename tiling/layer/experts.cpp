#include "tiling/layer/experts.h"

namespace tilemoe::ops::moe_layer {
namespace {

NamedAttrs routed_activation(const Call& call) {
  return {{"activation", call.activation},
          {"alpha", call.alpha},
          {"limit", call.limit},
          {"gate_cap", call.gate_cap},
          {"up_cap", call.up_cap}};
}

NamedAttrs of_any_stack(const Composer& c, const Call& call) {
  return {{"invariant", call.invariant},
          {"max_cores", cores_of(c.plan(), call)},
          {"out_dtype", call.Row == DType::kFloat16 ? "float16" : "bfloat16"}};
}

}  // namespace

// Ranks that are streams of one GPU run their experts at once. If each had a block for every core,
// most blocks would get too few tiles to fill their pipelines. A rank still takes several times its
// share, as one with many routes would otherwise end long after the others.
int64_t cores_of(const Plan& plan, const Call& call) {
  constexpr int64_t kShares = 4;
  const bool shares =
      plan.group != nullptr && plan.group->one_device && plan.platform.vendor != Vendor::kCpu;
  if (call.max_cores != 0 || !shares) return call.max_cores;
  return ceil_div(kShares * plan.platform.cores, call.rank_size);
}

Experts Experts::routed(const Composer& c, const Call& call) {
  Experts experts;
  experts.tensors_ = {{"w1", c.argument(kW1)},
                      {"w2", c.argument(kW2)},
                      {"w1_scale", c.argument(kW1Scale)},
                      {"w2_scale", c.argument(kW2Scale)},
                      {"w1_bias", c.argument(kW1Bias)},
                      {"w2_bias", c.argument(kW2Bias)}};
  experts.attrs_ = of_any_stack(c, call) | routed_activation(call) |
                   NamedAttrs{{"interleaved", call.interleaved},
                              {"weight_format", call.weight_format},
                              {"group_size", call.group_size}};
  experts.dtype_ = call.Weight;
  experts.scaled_ = call.has_w1_scale;
  return experts;
}

Experts Experts::shared(const Composer& c, const Call& call) {
  const NamedAttrs own{{"activation", call.shared_activation}, {"limit", call.shared_limit}};
  const bool same = call.shared_activation == SharedActivation::kSame;
  Experts experts;
  experts.tensors_ = {{"w1", c.argument(kSharedW1)},
                      {"w2", c.argument(kSharedW2)},
                      {"w1_scale", c.argument(kSharedW1Scale)},
                      {"w2_scale", c.argument(kSharedW2Scale)}};
  experts.attrs_ = of_any_stack(c, call) | (same ? routed_activation(call) : own) |
                   NamedAttrs{{"weight_format", call.shared_weight_format},
                              {"group_size", call.shared_group_size}};
  experts.dtype_ = call.Shared;
  experts.scaled_ = call.has_shared_w1_scale;
  return experts;
}

Tokens Experts::encode(Composer& c, const Value& x) const {
  // Scales beside other weights are a mistake, which the expert op names.
  if (!scaled_ || itemsize(dtype_) != 1 || dtype_ == DType::kUInt8) return {x, {}};
  const Outputs encoded =
      c.call("quantize", {{"x", x}}, {{"dtype", dtype_}, {"granularity", "per_1x128"}});
  return {encoded["y"], encoded["scale"]};
}

void Experts::run(Composer& c, std::string_view op, const Tokens& tokens,
                  const NamedValues& routing, const NamedAttrs& options, const Value& y) const {
  const NamedValues rows{{"x", tokens.x}, {"x_scale", tokens.scales}, {"y", y}};
  c.call(op, rows | tensors_ | routing, attrs_ | options);
}

}  // namespace tilemoe::ops::moe_layer
