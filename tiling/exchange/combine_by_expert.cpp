#include "tiling/exchange/combine_by_expert.h"

namespace tilemoe::ops::combine_by_expert {

void tile(const Call& call, Plan& plan) {
  const bool push = plan.key() >= kPushFloat16;
  const combine::Call by_rank{
      .Row = call.Row,
      .rank_size = call.rank_size,
      .blocks = call.blocks,
      .N = call.N,
      .H = call.H,
      .T = call.T,
      .K = call.K,
  };

  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.by_rank.link = tile_link(plan, Collective::kCombineByExpert,
                                  steps_of(call.phase, combine::sending_steps(push)));
  plan.launches.push_back(tile_combine(by_rank, push, tiling.by_rank, plan));
  if (!push) plan.window_uses.push_back(tiling.by_rank.link.window.combine_x.for_no_tensor());

  // The kernel loads a piece's routes ahead, so a piece need be no longer than a wave sums at once.
  tiling.by_rank.copy_pieces = tiling.by_rank.sum_pieces;
  tiling.slots = static_cast<int32_t>(call.G * call.C);
  tiling.capacity = Divisor::of(call.C);
}

}  // namespace tilemoe::ops::combine_by_expert
