#include "tiling/routing/moe_sum_backward.h"

namespace tilemoe::ops::moe_sum_backward {

void tile(const Call& call, Plan& plan) {
  const Pieces pieces = Pieces::cut(call.D * itemsize(call.Row), plan.platform, kCopyDepth);
  plan.make_tiling<Tiling>() = {call.T, static_cast<int32_t>(call.topk), itemsize(call.Row),
                                pieces};
  plan.launches.push_back(streaming::launch(0, call.T * pieces.per_row, plan.platform));
}

}  // namespace tilemoe::ops::moe_sum_backward
