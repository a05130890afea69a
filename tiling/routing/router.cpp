#include "tiling/routing/router.h"

#include <algorithm>
#include <cfloat>

namespace tilemoe::router {

float checked_cap(const char* name, double cap) {
  const bool usable = cap == 0 || (cap >= FLT_MIN && cap <= FLT_MAX);
  if (!usable) refuse(name, " is ", cap, ", but must be a positive float32, or 0 for none");
  return static_cast<float>(cap);
}

Tiling tiling_for(const Problem& problem, const Platform& platform) {
  const bool in_turn = !problem.small_groups && problem.kept_groups < problem.groups;

  Arena shared(16);
  Tiling tiling{
      .tokens = static_cast<int32_t>(problem.tokens),
      .experts = static_cast<int32_t>(problem.experts),
      .topk = static_cast<int32_t>(problem.topk),
      .groups = static_cast<int32_t>(problem.groups),
      .group_size = static_cast<int32_t>(problem.experts / problem.groups),
      .kept_groups = static_cast<int32_t>(problem.kept_groups),
      .small_groups = problem.small_groups,
      .softmax = problem.softmax,
      .renormalize = problem.renormalize,
      .scaling = static_cast<float>(problem.scaling),
      .wave_bytes = 0,
      .expert_keys = shared.add<uint32_t>(problem.small_groups ? kSmallGroups * platform.wave : 0),
      .group_keys = shared.add<float>(in_turn ? problem.groups : 0),
      .kept = shared.add<uint16_t>(in_turn ? problem.kept_groups : 0),
      .all_keys = shared.add<uint32_t>(problem.general ? problem.experts : 0),
      .options = problem.options,
  };
  tiling.wave_bytes = static_cast<int32_t>(round_up(shared.size(), 16));
  return tiling;
}

// A small batch spreads over all cores. A large one takes large blocks, of which fewer must start.
Launch launch_for(const Tiling& tiling, const Platform& platform) {
  const int64_t most = std::min(std::min(platform.max_threads, kMaxThreads) / platform.wave,
                                platform.shared_bytes / std::max(tiling.wave_bytes, 1));
  const auto waves = static_cast<int32_t>(
      std::max<int64_t>(std::min<int64_t>(ceil_div(tiling.tokens, platform.cores), most), 1));
  return {.blocks = ceil_div(tiling.tokens, waves),
          .threads = waves * platform.wave,
          .shared_bytes = waves * tiling.wave_bytes};
}

void tile(const Problem& problem, Plan& plan) {
  const Tiling& tiling = plan.make_tiling<Tiling>() = tiling_for(problem, plan.platform);
  if (problem.tokens > 0) plan.launches.push_back(launch_for(tiling, plan.platform));
}

}  // namespace tilemoe::router
