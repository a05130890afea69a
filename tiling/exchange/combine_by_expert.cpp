// convert_combine_input, and then combine. Each phase has a workspace of its own, so the sums are
// made in the step that sends them.
#include "tiling/exchange/combine_by_expert.h"

#include <algorithm>

#include "tiling/exchange/combine.h"
#include "tiling/exchange/halves.h"
#include "tiling/exchange/internode/frames.h"

namespace tilemoe::ops::combine_by_expert {
namespace {

// Writes the rows of `sums` that answer a received row.
void sum_routes(Composer& c, const Value& sums) {
  Plan& plan = c.plan();
  const Value total = c.scratch(DType::kInt32, {1});
  plan.make_tiling<Tiling>() = {plan.group->rank, plan.group->rank_size, {total.offset}};
  plan.launches.push_back({0, 1, plan.platform.wave});
  const int64_t rows = sums.shape[0];
  c.call("convert_combine_input", {{"packed_x", c.argument(kPackedX)},
                                   {"slot_map", c.argument(kSlotMap).narrow(0, 0, rows)},
                                   {"total", total},
                                   {"weights", c.argument(kRecvTopkWeights).narrow(0, 0, rows)},
                                   {"y", sums}});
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
  if ((steps & (in_buffer ? kAnnounce : kTransfer)) != 0) sum_routes(c, sums);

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
