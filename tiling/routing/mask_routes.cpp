#include "tiling/routing/mask_routes.h"

namespace tilemoe::ops::mask_routes {

void tile(const Call& call, Plan& plan) {
  const int64_t routes = call.T * call.K;
  plan.make_tiling<Tiling>() = {routes, call.K, call.Id == DType::kInt64};
  plan.launches.push_back(
      streaming::launch(0, ceil_div(routes, plan.platform.wave), plan.platform));
}

}  // namespace tilemoe::ops::mask_routes
