#include "tiling/routing/topk_route.h"

#include "tiling/compose.h"

namespace tilemoe::ops::topk_route {
namespace {

// The narrower top-k ops give the same bits, sooner. Returns whether one of them takes the call.
bool delegates(const Call& call, Plan& plan) {
  const bool softmax = call.scoring_func == ScoringFunc::kSoftmax;
  const bool takes_bias = !softmax && (call.Bias == DType::kFloat32 || call.Bias == call.Logit);
  if (call.has_expert_scale || call.has_given_ids || call.has_padding || call.has_num_tokens ||
      call.group_best != 0 || call.bias_on_logits || call.logit_cap != 0 ||
      call.scoring_func == ScoringFunc::kSqrtSoftplus || call.Id != DType::kInt32 ||
      (call.has_correction_bias && !takes_bias))
    return false;

  Composer c(plan);
  const NamedValues tensors{{"gating_output", c.argument(kLogits)},
                            {"topk_weights", c.argument(kTopkWeights)}};
  const NamedValues ids{{"topk_ids", c.argument(kTopkIds)}};
  const NamedAttrs grouped{{"topk", call.topk},
                           {"num_expert_group", call.num_expert_group},
                           {"routed_scaling_factor", call.routed_scaling_factor}};
  if (call.has_correction_bias) {
    c.call(
        "biased_grouped_topk",
        tensors | ids | NamedValues{{"correction_bias", c.argument(kCorrectionBias)}},
        grouped | NamedAttrs{{"topk_group", call.topk_group}, {"renormalize", call.renormalize}});
  } else if (softmax && call.num_expert_group == 1 && call.routed_scaling_factor == 1) {
    c.call("topk_softmax", tensors | NamedValues{{"topk_indices", c.argument(kTopkIds)}},
           {{"topk", call.topk}, {"need_renorm", call.renormalize}});
  } else {
    c.call("grouped_topk", tensors | ids,
           grouped | NamedAttrs{{"topk_grp", call.topk_group},
                                {"need_renorm", call.renormalize},
                                {"scoring_func", call.scoring_func}});
  }
  return true;
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  if (delegates(call, plan)) return;
  router::Problem problem = router::general_problem(call);
  problem.options.bias = call.Bias;
  problem.options.expert_scale = call.Scale;
  router::tile(problem, plan);
}

}  // namespace tilemoe::ops::topk_route
