#include "tiling/routing/sort.h"

#include <algorithm>
#include <bit>

namespace tilemoe::sorting {
namespace {

// A further launch costs as much as a block takes to count this many routes,
constexpr int64_t kRecountRoutes = 6144;
// to sum a table of this many counts,
constexpr int64_t kTableCounts = 16384;
// or to place this many routes.
constexpr int64_t kTableShare = 2048;

// The bytes that a block fills in about the time that it takes to start.
constexpr int64_t kFillBytes = 2048;

int64_t table_rows(const Problem& problem, const Platform& platform) {
  return std::max<int64_t>(std::min<int64_t>(kTableCounts / problem.experts, platform.cores), 2);
}

// How many waves' cursors fit in shared memory, beside the starts and the counts.
int64_t room_for_rankers(const Problem& problem, int64_t pitch, int64_t free_bytes) {
  const int64_t room = free_bytes / int64_t{sizeof(int32_t)};
  if (room < 3 * pitch) {
    refuse("there are ", problem.experts, " experts, but this device's shared memory can sort for ",
           std::max<int64_t>(room, 0) / 12 * 4);
  }
  return room / pitch - 2;
}

// The whole tiling but for the table, which the callers place in the workspace.
Tiling tile_shares(const Problem& problem, Way way, int64_t shares, const Platform& platform,
                   Arena& shared) {
  const int32_t threads = threads_on(platform);
  const int64_t pitch = round_up(problem.experts, 4);
  const int64_t recount_grain = problem.recount_whole_rows ? problem.columns : platform.wave;
  const Shares routes = Shares::cut(problem.rows * problem.columns, shares,
                                    way == Way::kRecount ? recount_grain : threads);

  const Region<int32_t> wave_sums = shared.add<int32_t>(threads);
  const int64_t room = room_for_rankers(problem, pitch, platform.shared_bytes - shared.size());
  const int64_t per_ranker = round_up(
      ceil_div(int64_t{routes.per_block}, std::min<int64_t>(room, threads / platform.wave)),
      platform.wave);
  const int64_t rankers = ceil_div(routes.per_block, per_ranker);

  return {
      .way = way,
      .routes = routes,
      .table_rows = routes.blocks(),
      .rankers = static_cast<int32_t>(rankers),
      .per_ranker = static_cast<int32_t>(per_ranker),
      .columns = Divisor::of(problem.columns),
      .block_size = Divisor::of(problem.block_size),
      .row_words = Divisor::of(pitch / 4),
      .experts = static_cast<int32_t>(problem.experts),
      .expert_bits = static_cast<int32_t>(std::bit_width(uint64_t(problem.experts))),
      .pitch = static_cast<int32_t>(pitch),
      .wide_ids = problem.wide_ids,
      .table = {},
      .wave_sums = wave_sums,
      .starts = shared.add<int32_t>(pitch),
      .counts = shared.add<int32_t>((1 + rankers) * pitch),
  };
}

}  // namespace

Way best_way(const Problem& problem, const Platform& platform) {
  const int64_t routes = problem.rows * problem.columns;
  if (routes <= kRecountRoutes) return Way::kRecount;
  return routes <= table_rows(problem, platform) * kTableShare ? Way::kTable : Way::kScan;
}

int32_t threads_on(const Platform& platform) { return std::min(kThreads, platform.max_threads); }

Tiling tile_for_one_block(const Problem& problem, const Platform& platform, Arena& shared) {
  return tile_shares(problem, Way::kRecount, 1, platform, shared);
}

Tiling tile(const Problem& problem, int32_t first_key, Plan& plan, Arena shared) {
  plan.prefer(first_key + static_cast<int32_t>(best_way(problem, plan.platform)));
  return add_launches(problem, static_cast<Way>(plan.key() - first_key), plan, shared);
}

Tiling add_launches(const Problem& problem, Way way, Plan& plan, Arena shared) {
  const Platform& platform = plan.platform;
  const int32_t threads = threads_on(platform);
  const int64_t shares = way == Way::kTable ? table_rows(problem, platform) : platform.cores;
  Tiling tiling = tile_shares(problem, way, shares, platform, shared);
  const Shares& routes = tiling.routes;
  tiling.table = plan.workspace.add<int32_t>(
      way == Way::kRecount ? 0 : int64_t{routes.blocks() + 1} * tiling.pitch);
  // The placing launch also wants a wave for each expert's padding.
  const int64_t fillers = std::min<int64_t>(
      std::max(problem.fill_bytes / kFillBytes, problem.experts * platform.wave / threads),
      platform.cores);

  // The first two stages use only the start of shared memory.
  if (way != Way::kRecount)
    plan.launches.push_back({kCount, routes.blocks(), threads, tiling.counts.offset});
  if (way == Way::kScan) {
    plan.launches.push_back(
        {kScan, ceil_div(tiling.pitch, platform.wave), threads, tiling.starts.offset});
  }
  const int32_t blocks = problem.spare_block
                             ? routes.blocks() + 1
                             : std::max(routes.blocks(), static_cast<int32_t>(fillers));
  plan.launches.push_back({kPlace, blocks, threads, shared.size()});
  return tiling;
}

}  // namespace tilemoe::sorting
