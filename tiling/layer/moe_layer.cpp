// Which ops make a layer, and how much scratch they get.
#include "tiling/layer/moe_layer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "tiling/layer/exchange.h"

namespace tilemoe::ops::moe_layer {
namespace {

// Up to this workspace, scratch covers the worst routing, which saves a copy of the rows.
constexpr int64_t kWorstCaseBytes = int64_t{2} << 30;

// With more tokens, the shared experts' tiles begin to fill a device, and a branch gains nothing.
constexpr int64_t kBranchTokens = 256;

// The definition cannot compare floats, so all such checks are here.
void refuse_ignored(const Call& call, const Plan& plan) {
  const auto needs = [](bool given, const char* what, bool present, const char* needed) {
    if (given && !present) refuse(what, " would be ignored without ", needed);
  };
  needs(call.token_bound != 0, "token_bound", plan.group != nullptr, "a group");
  needs(call.has_layer_id, "layer_id", plan.group != nullptr, "a group");
  needs(call.topk != 0 || call.renormalize || call.scoring_func != ScoringFunc::kSoftmax ||
            call.num_expert_group != 1 || call.topk_group != 1 || call.routed_scaling_factor != 1 ||
            call.group_best != 0 || call.bias_on_logits || call.logit_cap != 0,
        "the attributes of top-k", call.has_router, "a router");
  needs(call.router_norm != 0, "router_norm", call.has_router_scale, "router_scale");
  needs(call.latent_norm != 0, "latent_norm", call.has_latent_scale, "latent_scale");
  const bool own_activation = call.shared_activation != SharedActivation::kSame;
  needs(call.shared_limit != 7, "shared_limit", own_activation, "shared_activation");
  needs(call.shared_scale != 1 || own_activation || call.shared_group_size != 0 ||
            call.shared_weight_format != SharedWeightFormat::kPlain,
        "the shared experts' attributes", call.has_shared_w1, "shared_w1");
  if (!std::isfinite(static_cast<float>(call.shared_scale)))
    refuse("shared_scale is ", call.shared_scale, ", but must be finite");
}

class Layer {
 public:
  Layer(const Call& call, Plan& plan, int64_t capacity)
      : call_(call), c_(plan), experts_(Experts::routed(c_, call)) {
    if (plan.group != nullptr) exchange_.emplace(c_, call, capacity);
  }

  void add_calls() {
    const Value y = c_.argument(kY);
    if (!call_.has_shared_w1) return routed(y);
    sum_of(2, y, [&](const Value& parts) {
      const auto side = [&] { shared(parts.select(1, 1)); };
      const auto main = [&] { routed(parts.select(1, 0)); };
      if (!exchange_ && call_.T <= kBranchTokens && call_.max_workspace == 0)
        return c_.beside(side, main);
      c_.scope(main);
      side();
    });
  }

  // What the capacity should follow, or 0 if the call has no use for one.
  int64_t expected_routes() const {
    return exchange_ && !exchange_->is_by_expert() ? exchange_->expected_routes() : 0;
  }

 private:
  // `fill(parts)` writes [tokens, count, width], whose sum over the middle goes to `y`.
  template <class Fill>
  void sum_of(int64_t count, const Value& y, Fill fill) {
    if (count == 1) return fill(y.unsqueeze(1));
    const Value parts = c_.scratch(y.dtype, {call_.T, count, y.shape[1]});
    fill(parts);
    c_.call("moe_sum", {{"input", parts}, {"output", y}});
  }

  // For each token, the sum of weight × row over its slots.
  Value gather(const Value& rows, const Value& slots, const Value& weights, const Value& y = {}) {
    return c_.call("convert_combine_input", {{"packed_x", rows.unsqueeze(0)},
                                             {"slot_map", slots},
                                             {"weights", weights},
                                             {"y", y}})["y"];
  }

  void shared(const Value& y) {
    blaming("the shared experts", [&] {
      const Experts experts = Experts::shared(c_, call_);
      const Routes routes = routes_to_shared(c_, call_);
      on_one_rank(experts, experts.encode(c_, c_.argument(kX)), routes, {}, y);
    });
  }

  void routed(const Value& y) {
    if (!call_.has_latent_up) return route_and_run(c_.argument(kX), y);
    const NamedAttrs options{{"invariant", call_.invariant},
                             {"max_cores", cores_of(c_.plan(), call_)}};
    Value sum = c_.scratch(call_.Row, {call_.T, call_.D});
    route_and_run(
        c_.call("linear", {{"x", c_.argument(kX)}, {"w", c_.argument(kLatentDown)}}, options)["y"],
        sum);
    if (call_.has_latent_scale) {
      sum = c_.call("rms_norm", {{"x", sum}, {"scale", c_.argument(kLatentScale)}},
                    {{"epsilon", call_.latent_norm}})["y"];
    }
    c_.call("linear", {{"x", sum}, {"w", c_.argument(kLatentUp)}, {"y", y}}, options);
  }

  void route_and_run(const Value& x, const Value& y) {
    // One rank's op can weight its input and add identity experts. Otherwise both are done around
    // it, by the token's own rank, so that any number of ranks round alike.
    const bool in_op = !exchange_ && !call_.invariant;
    const bool weighs = call_.weight_on_input && !in_op;
    const bool adds = call_.identity_experts > 0 && (!in_op || call_.has_w1_scale);
    const NamedAttrs options{{"weight_first", call_.weight_on_input && !weighs},
                             {"identity_experts", adds ? 0 : call_.identity_experts}};
    Routes routes = find_routes(c_, call_);
    const bool unpads = call_.has_topk_ids && (call_.has_padding || call_.has_num_tokens);
    const bool widens = routes.weights.dtype != DType::kFloat32 && (exchange_ || weighs);
    const bool by_route = exchange_ && exchange_->returns_routes(call_.choices);
    if (unpads || widens || (by_route && call_.has_topk_ids) || adds) {
      Call split = call_;
      split.identity_experts = adds ? call_.identity_experts : 0;
      routes = split_routes(c_, split, routes);
    }
    sum_of(adds ? 2 : 1, y, [&](const Value& parts) {
      if (adds) gather(x, routes.identity_slots, routes.weights, parts.select(1, 1));
      if (weighs) return with_weighted_input(x, routes, parts.select(1, 0));
      run(experts_.encode(c_, x), routes, options, parts.select(1, 0));
    });
  }

  // Each choice has rows of its own, which the token's rank weights before it sends them.
  void with_weighted_input(const Value& x, const Routes& routes, const Value& y) {
    const Routes unit = unit_routes(c_, call_, 1);
    sum_of(call_.choices, y, [&](const Value& parts) {
      for (int64_t k = 0; k < call_.choices; ++k) {
        c_.scope([&] {
          const Value rows = gather(x, unit.slots, routes.weights.narrow(1, k, 1));
          run(experts_.encode(c_, rows), {unit.weights, routes.ids.narrow(1, k, 1)}, {},
              parts.select(1, k));
        });
      }
    });
  }

  void run(const Tokens& tokens, const Routes& routes, const NamedAttrs& options, const Value& y) {
    if (exchange_) return exchange_->run(tokens, routes, y);
    on_one_rank(experts_, tokens, routes, options, y);
  }

  void on_one_rank(const Experts& experts, const Tokens& tokens, const Routes& routes,
                   const NamedAttrs& options, const Value& y) {
    experts.run(c_, "fused_experts", tokens,
                {{"topk_ids", routes.ids}, {"topk_weights", routes.weights}},
                options | NamedAttrs{{"max_workspace", call_.max_workspace}}, y);
  }

  const Call& call_;
  Composer c_;
  const Experts experts_;
  std::optional<Exchange> exchange_;
};

}  // namespace

void tile(const Call& call, Plan& plan) {
  refuse_ignored(call, plan);
  const Plan empty = plan;
  const auto replan = [&](int64_t capacity) {
    plan = empty;
    Layer layer(call, plan, capacity);
    layer.add_calls();
    return layer.expected_routes();
  };

  // Past the budget, scratch holds half as many routes again as are expected, or what the cap
  // allows.
  const int64_t cap = call.max_workspace;
  const auto exceeds = [&](int64_t bytes) { return bytes > 0 && plan.workspace.size() > bytes; };
  const int64_t expected = replan(kWorstCase);
  if (expected > 0 && exceeds(cap > 0 ? cap : kWorstCaseBytes)) {
    int64_t capacity = expected * 3 / 2;
    for (replan(capacity); exceeds(cap) && capacity > 1; replan(capacity))
      capacity = capacity * 7 / 8;
  }
  if (exceeds(cap))
    refuse("max_workspace is ", cap, " bytes, but the call needs ", plan.workspace.size());
}

}  // namespace tilemoe::ops::moe_layer
