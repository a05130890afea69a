#include "tiling/exchange/convert_dispatch_output.h"

#include <algorithm>

namespace tilemoe::ops::convert_dispatch_output {
namespace {

// Where the keys cross on an H100, by `tilemoe bench convert --filter sweep`.
constexpr int64_t kSmallRoutes = 8192;

// With one launch, pieces are only as long as it takes for each wave of a block to have one.
int32_t words_per_lane(const sorting::Tiling& sort, int64_t row_bytes, const Platform& platform) {
  if (sort.way != sorting::Way::kRecount) return kCopyDepth;
  const int64_t waves = std::min(sorting::kThreads, platform.max_threads) / platform.wave;
  const int64_t waves_per_row =
      std::max<int64_t>(waves / sort.columns.quotient(sort.routes.per_block), 1);
  const int64_t words = ceil_div(row_bytes, waves_per_row * platform.wave * Pieces::kWordBytes);
  return static_cast<int32_t>(std::clamp<int64_t>(words, 1, kCopyDepth));
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  const int64_t bins = call.experts_per_rank * call.rank_size;
  const int64_t row_bytes = call.H * itemsize(call.Row);
  const sorting::Problem problem{
      .rows = call.N,
      .columns = call.K,
      .experts = bins,
      .wide_ids = call.Id == DType::kInt64,
      .fill_bytes = call.G * call.C * int64_t{sizeof(int32_t)},
      .recount_routes = kSmallRoutes,
      .recount_whole_rows = true,
  };
  const sorting::Tiling sort = sorting::tile(problem, kSmall, plan);
  const Pieces pieces =
      Pieces::cut(row_bytes, plan.platform, words_per_lane(sort, row_bytes, plan.platform));

  plan.make_tiling<Tiling>() = {
      .sort = sort,
      .pieces = pieces,
      .rows = static_cast<int32_t>(call.N),
      .itemsize = itemsize(call.Row),
      .local_experts = static_cast<int32_t>(call.experts_per_rank),
      .ranks = static_cast<int32_t>(call.rank_size),
      .max_tokens = Divisor::of(call.max_tokens),
      .bins_per_group = Divisor::of(bins / call.G),
      .capacity = static_cast<int32_t>(call.C),
      .by_group = Divisor::of(call.C),
      .slots = static_cast<int32_t>(call.G * call.C),
      .scales = static_cast<int32_t>(call.S),
      .transpose_scales = call.transpose_scales,
  };
  if (plan.key() != kSmall)
    plan.launches.push_back(streaming::launch(kCopy, call.N * pieces.per_row, plan.platform));
}

}  // namespace tilemoe::ops::convert_dispatch_output
