#include "tiling/layer/rms_norm_backward.h"

namespace tilemoe::ops::rms_norm_backward {

void tile(const Call& call, Plan& plan) {
  constexpr int32_t kMaxShares = 64;
  constexpr int32_t kLeastRows = 16;
  const Shares rows = Shares::cut(call.T, kMaxShares, kLeastRows);
  const int64_t sums = call.wants_scale ? rows.blocks() * call.H : 0;
  plan.make_tiling<Tiling>() = {
      .rows = rows,
      .columns = static_cast<int32_t>(call.H),
      .epsilon = static_cast<float>(call.epsilon),
      .factor = static_cast<float>(call.factor),
      .scale = call.Scale,
      .inverse_rms = plan.workspace.add<float>(call.T),
      .sums = plan.workspace.add<float>(sums),
  };
  const auto launch = [&](Stage stage, int64_t waves) {
    plan.launches.push_back(streaming::launch(stage, waves, plan.platform));
  };
  launch(kRows, call.T);
  if (!call.wants_scale) return;
  launch(kShares, ceil_div(sums, plan.platform.wave));
  launch(kTotal, ceil_div(call.H, plan.platform.wave));
}

}  // namespace tilemoe::ops::rms_norm_backward
