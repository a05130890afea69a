#include "tiling/exchange/combine_backward.h"

#include <algorithm>

#include "tiling/compose.h"

namespace tilemoe::ops::combine_backward {

void tile(const Call& call, Plan& plan) {
  Composer c(plan);
  const int64_t capacity = std::min(call.rows, call.rank_size * call.max_tokens);
  // Without ids, the number of experts only has to be equal on all ranks.
  const Outputs got = c.call("dispatch",
                             {{"x", c.argument(kGradY)},
                              {"token_slots", c.argument(kTokenSlots)},
                              {"rank_counts", c.argument(kRankCounts)},
                              {"dispatch_id", c.argument(kDispatchId)},
                              {"recv_x", c.argument(kGradX).narrow(0, 0, capacity)}},
                             {{"num_experts", call.rank_size},
                              {"capacity", capacity},
                              {"blocks", call.blocks},
                              {"token_bound", call.token_bound},
                              {"exact", call.exact}});

  plan.make_tiling<Tiling>() = {
      .rows = call.rows,
      .row_bytes = call.H * itemsize(call.Row),
      .received = {got["recv_rows"].offset},
  };
  const int64_t waves = std::min<int64_t>(call.rows, 32 * int64_t{plan.platform.cores});
  plan.launches.push_back(streaming::launch(0, waves, plan.platform));
}

}  // namespace tilemoe::ops::combine_backward
