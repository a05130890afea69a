#include "tiling/routing/moe_gate_dispatch_backward.h"

namespace tilemoe::ops::moe_gate_dispatch_backward {

void tile(const Call& call, Plan& plan) {
  const Pieces pieces =
      Pieces::cut(call.D * itemsize(call.Row), plan.platform, streaming::kSumDepth);
  plan.make_tiling<Tiling>() = {
      .sum = {call.T, static_cast<int32_t>(call.K), pieces},
      .rows = call.N,
      .experts = static_cast<int32_t>(call.E),
      .padded = call.use_pad,
      .claims = plan.workspace.add<uint64_t>(kSearchers),
  };
  plan.launches.push_back(streaming::launch(kSearch, kSearchers, plan.platform));
  if (call.has_grad_y)
    plan.launches.push_back(streaming::launch(kTokens, call.T * pieces.per_row, plan.platform));
  if (call.has_grad_combine_weights)
    plan.launches.push_back(streaming::launch(kLogits, call.T, plan.platform));
}

}  // namespace tilemoe::ops::moe_gate_dispatch_backward
