#include "tiling/layer/rms_norm.h"

#include <algorithm>
#include <cmath>

namespace tilemoe::ops::rms_norm {

void tile(const Call& call, Plan& plan) {
  const auto epsilon = static_cast<float>(call.epsilon);
  const auto factor = static_cast<float>(call.factor);
  if (!std::isfinite(epsilon) || epsilon < 0)
    refuse("epsilon is ", call.epsilon, ", but must be finite and not negative");
  if (!std::isfinite(factor)) refuse("factor is ", call.factor, ", but must be finite");

  const Platform& platform = plan.platform;
  const int32_t threads = std::min(kThreads, platform.max_threads);
  Arena shared(sizeof(float));
  plan.make_tiling<Tiling>() = {
      .rows = static_cast<int32_t>(call.T),
      .columns = static_cast<int32_t>(call.H),
      .epsilon = epsilon,
      .factor = factor,
      .scale = call.Scale,
      .shared_sums = shared.add<float>(threads / platform.wave),
  };
  plan.launches.push_back({0, platform.blocks_for(call.T, 8), threads, shared.size()});
}

}  // namespace tilemoe::ops::rms_norm
