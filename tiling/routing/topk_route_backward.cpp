#include "tiling/routing/topk_route_backward.h"

namespace tilemoe::ops::topk_route_backward {

void tile(const Call& call, Plan& plan) {
  plan.make_tiling<Tiling>() = {
      .tokens = static_cast<int32_t>(call.T),
      .experts = static_cast<int32_t>(call.R),
      .topk = static_cast<int32_t>(call.K),
      .scoring = router::scoring_of(call.scoring_func),
      .renormalize = call.renormalize,
      .scaling = static_cast<float>(call.routed_scaling_factor),
      .logit_cap = router::checked_cap("logit_cap", call.logit_cap),
      .logits = call.Logit,
      .expert_scale = call.Scale,
      .wide_ids = call.Id == DType::kInt64,
      .scale_terms = plan.workspace.add<float>(call.wants_expert_scale ? call.T * call.K : 0),
  };
  plan.launches.push_back(streaming::launch(kTokens, call.T, plan.platform));
  if (call.wants_expert_scale)
    plan.launches.push_back(streaming::launch(kExperts, call.R, plan.platform));
}

}  // namespace tilemoe::ops::topk_route_backward
