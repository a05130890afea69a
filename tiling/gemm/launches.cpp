#include "tiling/gemm/launches.h"

#include <algorithm>

namespace tilemoe::gemm {

Launches::Launches(const Config& config, const Workload& workload, const Schedule& schedule,
                   int64_t row_tiles, Plan& plan)
    : config_(config),
      workload_(workload),
      schedule_(schedule),
      row_tiles_(row_tiles),
      plan_(plan) {
  const Platform& platform = plan.platform;
  int64_t work_tiles = 0;
  for (const GemmDesc& desc : workload.gemms)
    work_tiles = std::max(work_tiles, row_tiles * work_per_row_tile(desc));

  // A GPU spreads blocks over all its cores before it gives any core a second. So a launch keeps to
  // some of the cores only by having no more blocks than that.
  const bool limited = workload.cores < platform.cores;
  const auto blocks_for = [&](int32_t per_core) {
    return std::min(platform.blocks_for(work_tiles, per_core),
                    limited ? workload.cores : INT32_MAX);
  };
  if (!config.warp_specialized()) {
    shared_ = lay_out(config, platform);
    max_blocks_ = blocks_for(config.blocks_per_core);
    return;
  }
  // Persistent blocks prefetch from tile to tile, so there are only as many as are resident.
  tma_ = tma_hints(config, workload, platform);
  if (config.packed) {
    max_blocks_ = blocks_for(config.blocks_per_core);
    return;
  }
  const int32_t k_blocks = k_blocks_in(workload.gemms.back().b_row_bytes());
  const int32_t resident = limited ? 1 : resident_blocks(config, work_tiles, k_blocks, platform);
  shared_ = lay_out(config, platform, resident);
  max_blocks_ = blocks_for(resident);

  // Each GEMM has tensor maps of its own, as it writes them while the one before still runs.
  tma_.maps = plan.workspace.add<std::byte>(std::ssize(workload.gemms) * map_bytes_per_gemm() +
                                            kTensorMapBytes);
}

void Launches::add(int32_t index, const Matrix& a, const Matrix& d, PdlPrefetch prefetch,
                   const Operand& z) {
  const auto [tiling, launch] = describe(index, a, d, prefetch, z);
  plan_.make_tiling<Tiling>() = tiling;
  plan_.launches.push_back(launch);
}

Launches::Described Launches::describe(int32_t index, const Matrix& a, const Matrix& d,
                                       PdlPrefetch prefetch, const Operand& z) const {
  const GemmDesc& desc = workload_.gemms[index];
  const bool paired = max_blocks_ >= 2 && gains_from_clusters(config_, desc, workload_);
  const int32_t cluster_blocks = paired ? 2 : 1;
  const int32_t per_row_tile = ceil_div(work_per_row_tile(desc), cluster_blocks);
  const int64_t work_tiles = row_tiles_ * per_row_tile;
  if (work_tiles > INT32_MAX / 2) {
    refuse(int64_t{schedule_.chunk_tokens} * schedule_.choices.value, " routes of ", desc.n,
           " columns are too many for one call");
  }
  SharedMemory shared = shared_;
  if (config_.warp_specialized() && config_.packed) {
    shared = lay_out_panels(config_, desc, std::min<int64_t>(work_tiles, max_blocks_),
                            index > 0 && !schedule_.chained, plan_.platform);
  } else if (desc.transposed && !config_.warp_specialized()) {
    shared = lay_out_transposed(config_, plan_.platform);
  }
  Tiling tiling{
      .schedule = schedule_,
      .gemm =
          {
              .desc = desc,
              .a = a,
              .d = {d.values, z.present() ? z : d.scales, d.format},
              .row_bytes = desc.b_row_bytes(),
              .k_blocks = k_blocks_in(desc.b_row_bytes()),
              .tile_columns = tile_columns(desc),
              .work_per_row_tile = per_row_tile,
              .first_gemm_tiles = work_per_row_tile(workload_.gemms.front()),
              .prefetch = prefetch,
              .paired = paired,
              .a_in_order = (a.values.sorted || !has_ids(schedule_.routing.source)) &&
                            (desc.gate != Gate::kInterleaved || desc.transposed),
          },
      .shared = shared.layout,
      .tma = tma_,
      .xcds = plan_.platform.xcds(),
  };
  if (config_.warp_specialized()) tiling.tma.maps.offset += index * map_bytes_per_gemm();

  // A block may have more threads than the twin offers to other ops.
  const Launch launch{
      .stage = config_.stage_for(desc, d.format, z.present()),
      .blocks =
          cluster_blocks * std::min(max_blocks_ / cluster_blocks, static_cast<int32_t>(work_tiles)),
      .threads = config_.waves() * plan_.platform.wave + config_.producer_threads,
      .shared_bytes = shared.bytes,
      .part = index,
      .cluster_blocks = cluster_blocks,
  };
  return {tiling, launch};
}

}  // namespace tilemoe::gemm
