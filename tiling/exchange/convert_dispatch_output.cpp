#include "tiling/exchange/convert_dispatch_output.h"

#include <algorithm>

#include "tiling/exchange/rows_in_use.h"

namespace tilemoe::ops::convert_dispatch_output {
namespace {

// The bytes of x that a core prefetches into L2 during the sort. More would delay the ids' loads.
constexpr int64_t kAheadBytes = 32 << 10;

// The words that a lane holds of a piece. When one launch both sorts and copies, pieces are just
// short enough for each wave of a block to have one.
int32_t depth_for(const sorting::Tiling& sort, int64_t row_bytes, const Platform& platform) {
  if (sort.way != sorting::Way::kRecount) return kScatterDepth;
  const int64_t waves = std::min(sorting::kThreads, platform.max_threads) / platform.wave;
  const int64_t waves_per_row =
      std::max<int64_t>(waves / sort.columns.quotient(sort.routes.per_block), 1);
  const int64_t words = ceil_div(row_bytes, waves_per_row * platform.wave * Pieces::kWordBytes);
  return static_cast<int32_t>(std::clamp<int64_t>(words, 1, kCopyDepth));
}

sorting::Problem sorting_problem(const Call& call) {
  return {
      .rows = call.N,
      .columns = call.K,
      .experts = call.experts_per_rank * call.rank_size,
      .wide_ids = call.Id == DType::kInt64,
      .fill_bytes = call.G * call.C * int64_t{sizeof(int32_t)},
      .recount_whole_rows = true,
  };
}

Tiling tile_regrouping(const Call& call, const sorting::Tiling& sort, int32_t words_per_lane,
                       const Platform& platform) {
  const int64_t row_bytes = call.H * itemsize(call.Row);
  const int64_t rows_ahead = platform.cores * kAheadBytes / std::max<int64_t>(row_bytes, 1);
  return {
      .sort = sort,
      .pieces = Pieces::cut(row_bytes, platform, words_per_lane),
      .rows = static_cast<int32_t>(call.N),
      .rows_ahead = static_cast<int32_t>(std::min(call.N, rows_ahead)),
      .itemsize = itemsize(call.Row),
      .local_experts = static_cast<int32_t>(call.experts_per_rank),
      .ranks = static_cast<int32_t>(call.rank_size),
      .max_tokens = Divisor::of(call.max_tokens),
      .bins_per_group = Divisor::of(sort.experts / call.G),
      .capacity = static_cast<int32_t>(call.C),
      .by_group = Divisor::of(call.C),
      .slots = static_cast<int32_t>(call.G * call.C),
      .alignment = Divisor::of(call.alignment),
      .bins_per_expert = Divisor::of(call.rank_size),
      .shared_gaps = {},
      .scales = static_cast<int32_t>(call.S),
      .transpose_scales = call.transpose_scales,
  };
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  const Platform& platform = plan.platform;
  Arena shared(16);
  const auto gaps = shared.add<int32_t>(call.alignment > 1 ? call.experts_per_rank : 0);
  const sorting::Tiling sort = sorting::tile(sorting_problem(call), kSmall, plan, shared);
  const int32_t depth = depth_for(sort, call.H * itemsize(call.Row), platform);
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling = tile_regrouping(call, sort, depth, platform);
  tiling.shared_gaps = gaps;
  if (plan.key() != kSmall)
    plan.launches.push_back(launch_for_rows(kCopy, call, tiling.pieces, platform));
}

}  // namespace tilemoe::ops::convert_dispatch_output
