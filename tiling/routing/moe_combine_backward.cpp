#include "tiling/routing/moe_combine_backward.h"

namespace tilemoe::ops::moe_combine_backward {

void tile(const Call& call, Plan& plan) {
  const int64_t routes = call.T * call.K;
  const Pieces pieces =
      Pieces::cut(call.D * itemsize(call.Row), plan.platform, streaming::kSumDepth);
  plan.make_tiling<Tiling>() = {
      .rows = call.rows,
      .routes = static_cast<int32_t>(routes),
      .topk = static_cast<int32_t>(routes == 0 ? 1 : call.K),
      .pieces = pieces,
      .weights = call.Weight,
      .wide_indices = call.Index == DType::kInt64,
      .heads = plan.workspace.add<uint32_t>(call.wants_x ? call.rows : 0),
      .links = plan.workspace.add<uint32_t>(call.wants_x ? routes : 0),
  };
  const auto launch = [&](Stage stage, int64_t waves) {
    plan.launches.push_back(streaming::launch(stage, waves, plan.platform));
  };
  if (call.wants_x) {
    launch(kClear, ceil_div(call.rows, plan.platform.wave));
    launch(kLink, ceil_div(routes, plan.platform.wave));
    launch(kRows, call.rows * pieces.per_row);
  }
  if (call.wants_combine_weights) launch(kWeights, routes);
}

}  // namespace tilemoe::ops::moe_combine_backward
