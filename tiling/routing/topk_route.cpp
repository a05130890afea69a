#include "tiling/routing/topk_route.h"

namespace tilemoe::ops::topk_route {

void tile(const Call& call, Plan& plan) {
  router::Problem problem = router::general_problem(call);
  problem.options.bias = call.Bias;
  problem.options.expert_scale = call.Scale;
  router::tile(problem, plan);
}

}  // namespace tilemoe::ops::topk_route
