// The sums of convert_combine_input, and then combine. Each phase has a workspace of its own, so
// the sums are made in the step that sends them.
#include "tiling/exchange/combine_by_expert.h"

#include <algorithm>

#include "tiling/exchange/combine.h"
#include "tiling/exchange/halves.h"
#include "tiling/exchange/internode/frames.h"

namespace tilemoe::ops::combine_by_expert {
namespace {

// Writes the rows of `sums` that answer a received row.
void sum_routes(const Call& call, const Value& sums, Plan& plan) {
  const GroupShape& group = *plan.group;
  const Platform& platform = plan.platform;
  const Pieces pieces = Pieces::cut(call.H * itemsize(call.Row), platform, kSumDepth);
  plan.make_tiling<Tiling>() = {
      .pieces = pieces,
      .rank = group.rank,
      .rank_size = group.rank_size,
      .rows = static_cast<int32_t>(sums.shape[0]),
      .topk = static_cast<int32_t>(call.K),
      .slots = static_cast<int32_t>(call.G * call.C),
      .capacity = Divisor::of(call.C),
      .in_window = sums.home == Value::Home::kWindow,
      .sums = {sums.offset},
  };
  // With few rows, ranks on one device each keep to their share of the cores, since a peer that is
  // done first holds its own while it waits in the combine. With many, small blocks balance better.
  constexpr int64_t kFewPiecesPerWave = 128;
  const int64_t items = sums.shape[0] * pieces.per_row;
  const int64_t share_waves = int64_t{group.max_blocks} * kThreads / platform.wave;
  const bool shares = group.one_device && items <= kFewPiecesPerWave * share_waves;
  const int32_t threads = std::min(shares ? kThreads : kThreads / 3, platform.max_threads);
  int32_t blocks = platform.blocks_for(ceil_div(items, threads / platform.wave), shares ? 1 : 32);
  if (shares) blocks = std::min(blocks, group.max_blocks);
  plan.launches.push_back({0, blocks, threads});
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  const GroupShape& group = *plan.group;
  Composer c(plan);
  const bool push = plan.key() >= kPushFloat16;
  // A push leaves the combine buffer alone, since packed_x may lie there.
  const bool in_buffer = !push && !internode::spans_nodes(group);
  const int64_t rows = std::min(call.N, group.max_rows());
  const Value sums =
      in_buffer ? Composer::in_window(WindowLayout::of(group).combine_x, call.Row, {rows, call.H})
                : c.scratch(call.Row, {rows, call.H});
  // Between nodes, rows are pushed whatever the key.
  const uint32_t steps = steps_of(call.phase, combine::sending_steps(!in_buffer));
  if ((steps & (in_buffer ? kAnnounce : kTransfer)) != 0) sum_routes(call, sums, plan);

  static_assert(kPushFloat32 - kPullFloat16 == combine::kPushFloat32 - combine::kPullFloat16);
  call_as(Collective::kCombineByExpert, c, "combine",
          {{"x", sums},
           {"token_slots", c.argument(kTokenSlots)},
           {"rank_counts", c.argument(kRankCounts)},
           {"dispatch_id", c.argument(kDispatchId)},
           {"y", c.argument(kY)}},
          {{"blocks", exchange_blocks(group, call.blocks)},
           {"phase", call.phase},
           {"token_bound", call.token_bound}},
          plan.key() - kPullFloat16 + combine::kPullFloat16);
}

}  // namespace tilemoe::ops::combine_by_expert
