#include "tiling/gemm/launches.h"

#include <algorithm>

namespace tilemoe::gemm {

Launches::Launches(const Config& config, const Workload& workload, const Schedule& schedule,
                   int64_t row_tiles, Plan& plan, Slabs slabs)
    : config_(config),
      workload_(workload),
      schedule_(schedule),
      row_tiles_(row_tiles),
      plan_(plan),
      slabs_(slabs) {
  if (!config.warp_specialized()) return;
  tma_ = tma_hints(config, workload, plan.platform);
  if (config.packed) return;

  // Each GEMM has tensor maps of its own, as it writes them while the one before still runs.
  tma_.maps =
      plan.workspace.add<std::byte>(map_bytes_before(std::ssize(workload.gemms)) + kTensorMapBytes);
}

Slabs Launches::slabs_of(int32_t index) const {
  return index + 1 == std::ssize(workload_.gemms) ? slabs_ : Slabs{};
}

Launches::Grid Launches::grid_of(int32_t index) const {
  const GemmDesc& desc = workload_.gemms[index];
  const Platform& platform = plan_.platform;

  // A GPU spreads blocks over all its cores before it gives any core a second. So a launch keeps to
  // some of the cores only by having no more blocks than that.
  const bool limited = workload_.cores < platform.cores;
  Grid grid{.per_core = limited ? 1 : config_.blocks_per_core};
  // Persistent blocks prefetch from tile to tile, so there are only as many as are resident.
  if (config_.warp_specialized() && !config_.packed && !limited)
    grid.per_core = resident_blocks(config_, workload_, desc, row_tiles_, platform);
  const int32_t most = grid.per_core * (workload_.cores - slabs_of(index).sum_cores);
  grid.strip = strip_tiles(config_, desc, row_tiles_, most);
  grid.work_per_row_tile = ceil_div(config_.column_tiles(desc), grid.strip) * desc.splits();
  grid.blocks =
      std::min(most, platform.blocks_for(row_tiles_ * grid.work_per_row_tile, grid.per_core));
  return grid;
}

// The second GEMM has about half the first's work in a row tile, and should have enough to fill the
// time of one of the first's work tiles. The packed keys link all that they may.
Links Launches::links() const {
  if (!schedule_.chained) return {};
  const Grid first = grid_of(0);
  return {
      .row_tiles = config_.packed ? INT32_MAX : ceil_div(2 * first.blocks, first.work_per_row_tile),
      .positions = linked_positions_,
      .work_tiles = first.work_per_row_tile};
}

// An op's first launch cannot write its tensor maps ahead of time, and so asks for its own weights.
//
// A first GEMM asks for the second's. That is needless with no sort, as the second then starts
// beside it. And it is slower if the second has a short k, and experts have several rows.
L2Hints Launches::l2_hints(int32_t index, const Grid& grid, PdlPrefetch prefetch) const {
  constexpr int32_t kFirstBytes = 16 << 10;
  constexpr int32_t kNextBytes = 8 << 20;  // Of all blocks.
  const bool first = prefetch == PdlPrefetch::kNothing && !workload_.gemms[index].transposed;
  L2Hints hints{.first_bytes = first ? kFirstBytes : 0};
  const bool short_k = workload_.expected_routes > workload_.experts &&
                       k_blocks_in(workload_.gemms.back().b_row_bytes()) < 4;
  if (index + 1 < std::ssize(workload_.gemms) && !schedule_.unsorted && !short_k) {
    hints.next_bytes = kNextBytes / std::max(grid.blocks, plan_.platform.cores) / 1024 * 1024;
    hints.next_b = workload_.gemms[index + 1].b.values;
  }
  return hints;
}

int64_t Launches::map_bytes_before(int64_t index) const {
  int64_t blocks = 0;
  for (int32_t i = 0; i < index; ++i) blocks += grid_of(i).blocks;
  return blocks * kTensorMapsPerBlock * kTensorMapBytes;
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
  const Grid grid = grid_of(index);
  const bool slabs = static_cast<bool>(slabs_of(index));
  const bool paired = grid.blocks >= 2 && gains_from_clusters(config_, desc, workload_);
  const int32_t cluster_blocks = paired ? 2 : 1;
  const int32_t per_row_tile = ceil_div(grid.work_per_row_tile, cluster_blocks);
  const int64_t work_tiles = row_tiles_ * per_row_tile;
  if (work_tiles > INT32_MAX / 2) {
    refuse(int64_t{schedule_.chunk_tokens} * schedule_.choices.value, " routes of ", desc.n,
           " columns are too many for one call");
  }
  SharedMemory shared{};
  if (config_.warp_specialized() && config_.packed) {
    shared =
        lay_out_panels(config_, desc, grid.blocks, index > 0 && !schedule_.chained, plan_.platform);
  } else if (desc.transposed && !config_.warp_specialized()) {
    shared = lay_out_transposed(config_, plan_.platform);
  } else {
    shared = lay_out(config_, plan_.platform, config_.warp_specialized() ? grid.per_core : 1);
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
              .tile_columns = config_.tile_columns(desc),
              .work_columns = grid.strip * config_.tile_columns(desc),
              .work_per_row_tile = per_row_tile,
              .links = links(),
              .hints = l2_hints(index, grid, prefetch),
              .prefetch = prefetch,
              .paired = paired,
              .slabs = slabs,
              .brief = index == 0 && is_brief(workload_, plan_.platform),
              .plain = desc.is_plain_swiglu() && !d.format.scaled(),
              .usual = desc.has_usual_activation() && d.format.dtype == desc.a.dtype,
              .a_in_order =
                  (a.values.sorted || !has_ids(schedule_.routing.source)) &&
                  (desc.gate != Gate::kInterleaved || desc.transposed || config_.in_pairs),
              .d_in_order = d.values.sorted && !d.scales.present() && !z.present() &&
                            !desc.weighted && !desc.has_terms_by_b_row(),
          },
      .shared = shared.layout,
      // Beside slabs B leaves L2 first, and so has no blank for long reads; see tma_hints().
      .tma = slabs ? TmaParams{.maps = tma_.maps, .evict_first = true} : tma_,
      .xcds = plan_.platform.xcds(),
  };
  if (config_.warp_specialized()) tiling.tma.maps.offset += map_bytes_before(index);

  // A block may have more threads than the twin offers to other ops.
  const Launch launch{
      .stage = config_.stage_for(desc, d.format, z.present()),
      .blocks =
          cluster_blocks * std::min(grid.blocks / cluster_blocks, static_cast<int32_t>(work_tiles)),
      .threads = config_.waves() * plan_.platform.wave + config_.producer_threads,
      .shared_bytes = shared.bytes,
      .part = index,
      .cluster_blocks = cluster_blocks,
  };
  return {tiling, launch};
}

}  // namespace tilemoe::gemm
