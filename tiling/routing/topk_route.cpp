#include "tiling/routing/topk_route.h"

#include "tiling/compose.h"

namespace tilemoe::ops::topk_route {
namespace {

// Whether a narrower top-k op could take the call but for its padding. Those give the same bits,
// sooner.
bool is_narrow(const Call& call) {
  const bool takes_bias = call.scoring_func == ScoringFunc::kSigmoid &&
                          (call.Bias == DType::kFloat32 || call.Bias == call.Logit);
  return !call.has_expert_scale && !call.has_given_ids && call.group_best == 0 &&
         !call.bias_on_logits && call.logit_cap == 0 &&
         call.scoring_func != ScoringFunc::kSqrtSoftplus && call.Id == DType::kInt32 &&
         (takes_bias || !call.has_correction_bias);
}

Stage stage_for(const Call& call, const Platform& platform) {
  const bool fp32 = call.Logit == DType::kFloat32;
  if (!is_narrow(call) || call.Logit == DType::kFloat16) return kGeneral;
  if (call.has_correction_bias) return fp32 ? kBiasedFp32 : kGeneral;
  if (call.num_expert_group == 1 && call.R <= kFewPerLane * platform.wave)
    return fp32 ? kFewFp32 : kFewBf16;
  return fp32 ? kAnyFp32 : kAnyBf16;
}

void delegate(const Call& call, Plan& plan) {
  const bool softmax = call.scoring_func == ScoringFunc::kSoftmax;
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
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  if (is_narrow(call) && !call.has_padding && !call.has_num_tokens) {
    delegate(call, plan);
    return;
  }
  router::Problem problem = router::general_problem(call);
  problem.options.bias = call.Bias;
  problem.options.expert_scale = call.Scale;
  const Tiling& tiling = plan.make_tiling<Tiling>() = router::tiling_for(problem, plan.platform);
  Launch launch = router::launch_for(tiling, plan.platform);
  launch.stage = stage_for(call, plan.platform);
  if (call.T > 0) plan.launches.push_back(launch);
}

}  // namespace tilemoe::ops::topk_route
