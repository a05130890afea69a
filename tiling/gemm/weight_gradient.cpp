#include "tiling/gemm/weight_gradient.h"

#include <algorithm>

#include "tiling/gemm/params.h"

namespace tilemoe::gemm {

void add_weight_gradient(WeightGradientDesc desc, const Schedule& schedule, int32_t cores,
                         bool independent, Plan& plan) {
  constexpr int32_t kPortableBlocksPerCore = 64;
  const Platform& platform = plan.platform;
  const bool hopper = config_of(plan.key()).chip == Chip::kSm90;
  const WeightGradientConfig& config = hopper ? kHopperWeightGradient : kPortableWeightGradient;
  // On Hopper TMA loads a B whose rows are in order, and two blocks share it. So an A that alone is
  // in order takes B's place.
  if (desc.a.sorted && !desc.b.sorted && !desc.accumulates) {
    std::swap(desc.a, desc.b);
    std::swap(desc.m, desc.n);
    desc.transposed = true;
  }
  const bool b_in_order = hopper && (desc.b.sorted || !has_ids(schedule.routing.source));

  // With an odd number of tiles of rows, one of the last pair is idle.
  constexpr int32_t kManyTiles = 15;
  const int32_t single_tiles = ceil_div(desc.m, config.rows);
  const bool paired =
      b_in_order && cores >= 2 && (single_tiles % 2 == 0 || single_tiles >= kManyTiles);
  const int32_t cluster_blocks = paired ? 2 : 1;
  const int64_t column_tiles = ceil_div(desc.n, config.columns);
  const int64_t row_tiles = ceil_div(single_tiles, cluster_blocks);
  const int64_t expert_tiles = row_tiles * column_tiles;
  const int64_t tiles = schedule.experts * expert_tiles;
  if (tiles > INT32_MAX / 2)
    refuse(schedule.experts, " experts of ", desc.m, " × ", desc.n, " are too many for one call");

  // The tiles that run at the same time are then about as wide as they are high.
  constexpr int32_t kBandColumns = 2048;
  const int64_t bands = std::max(ceil_div(desc.n, kBandColumns), 1);
  const int64_t band_width = std::max<int64_t>(ceil_div(column_tiles, bands), 1);

  const int32_t sources = hopper ? 0 : 2 * kLocatedRoutes;
  const int64_t room = platform.shared_bytes - sources * int64_t{sizeof(std::byte*)};
  const int32_t stages =
      hopper || room >= int64_t{config.max_stages} * config.stage_bytes() ? config.max_stages : 1;
  const int32_t resident =
      platform.blocks_for(tiles * cluster_blocks, hopper ? 1 : kPortableBlocksPerCore);
  const int32_t most = cores < platform.cores ? std::min(resident, cores) : resident;
  const int32_t blocks = most / cluster_blocks * cluster_blocks;

  Arena shared(16);
  shared.add<std::byte>(stages * config.stage_bytes() +
                        (hopper ? kStageAlignment + kStagedBytes : 0));
  plan.make_tiling<WeightGradientTiling>() = {
      .schedule = schedule,
      .desc = desc,
      .expert_tiles = Divisor::of(expert_tiles),
      .band_tiles = Divisor::of(row_tiles * band_width),
      .band_width = Divisor::of(band_width),
      .last_band_width = Divisor::of(column_tiles % band_width),
      .whole_bands = static_cast<int32_t>(column_tiles / band_width),
      .stages = stages,
      .xcds = platform.xcds(),
      .sources = shared.add<const std::byte*>(sources),
      .barriers = shared.add<uint64_t>(hopper ? 2 * (stages + 2) : 0),
      .maps = plan.workspace.add<std::byte>(hopper ? (kGradientMaps * blocks + 1) * kTensorMapBytes
                                                   : 0),
      .b_in_order = b_in_order,
      .paired = paired,
      .independent = independent,
  };
  plan.launches.push_back({.stage = kWeightGradient,
                           .blocks = blocks,
                           .threads = config.threads,
                           .shared_bytes = shared.size(),
                           .cluster_blocks = cluster_blocks});
}

}  // namespace tilemoe::gemm
