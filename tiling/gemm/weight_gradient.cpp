#include "tiling/gemm/weight_gradient.h"

#include <algorithm>

#include "tiling/gemm/params.h"

namespace tilemoe::gemm {

void add_weight_gradient(const WeightGradientDesc& desc, const Schedule& schedule, int32_t cores,
                         Plan& plan) {
  constexpr int32_t kPortableBlocksPerCore = 64;
  const Platform& platform = plan.platform;
  const bool hopper = config_of(plan.key()).chip == Chip::kSm90;
  const WeightGradientConfig& config = hopper ? kHopperWeightGradient : kPortableWeightGradient;
  const int64_t column_tiles = ceil_div(desc.n, config.columns);
  const int64_t expert_tiles = ceil_div(desc.m, config.rows) * column_tiles;
  const int64_t tiles = schedule.experts * expert_tiles;
  if (tiles > INT32_MAX / 2)
    refuse(schedule.experts, " experts of ", desc.m, " × ", desc.n, " are too many for one call");

  const int32_t sources = hopper ? 0 : 2 * kLocatedRoutes;
  const int64_t room = platform.shared_bytes - sources * int64_t{sizeof(std::byte*)};
  const int32_t stages =
      hopper || room >= int64_t{config.max_stages} * config.stage_bytes() ? config.max_stages : 1;
  Arena shared(16);
  shared.add<std::byte>(stages * config.stage_bytes() + (hopper ? kStageAlignment : 0));
  plan.make_tiling<WeightGradientTiling>() = {
      .schedule = schedule,
      .desc = desc,
      .expert_tiles = Divisor::of(expert_tiles),
      .column_tiles = Divisor::of(column_tiles),
      .stages = stages,
      .xcds = platform.xcds(),
      .sources = shared.add<const std::byte*>(sources),
      .barriers = shared.add<uint64_t>(hopper ? 2 * stages : 0),
  };
  const int32_t blocks = platform.blocks_for(tiles, hopper ? 1 : kPortableBlocksPerCore);
  plan.launches.push_back({kWeightGradient,
                           cores < platform.cores ? std::min(blocks, cores) : blocks,
                           config.threads, shared.size()});
}

}  // namespace tilemoe::gemm
