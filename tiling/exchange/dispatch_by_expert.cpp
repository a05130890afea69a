#include "tiling/exchange/dispatch_by_expert.h"

#include <algorithm>

namespace tilemoe::ops::dispatch_by_expert {
namespace {

static_assert(sorting::kThreads == kExchangeThreads);

dispatch::Call as_dispatch(const Call& call) {
  return {
      .Row = call.Row,
      .Id = call.Id,
      .Scale = call.Scale,
      .rank_size = call.rank_size,
      .num_experts = call.num_experts,
      .blocks = call.blocks,
      .T = call.T,
      .H = call.H,
      .has_topk_ids = true,
      .K = call.K,
      .has_topk_weights = call.has_topk_weights,
      .has_scales = call.has_scales,
      .S = call.S,
      .C = call.N,
  };
}

convert_dispatch_output::Call as_convert(const Call& call) {
  return {
      .Row = call.Row,
      .Id = call.Id,
      .experts_per_rank = call.L,
      .rank_size = call.rank_size,
      .max_tokens = call.max_tokens,
      .transpose_scales = call.transpose_scales,
      .alignment = 1,
      .N = call.N,
      .H = call.H,
      .S = call.S,
      .K = call.K,
      .G = call.G,
      .C = call.C,
  };
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  if (dispatch::prefers_all_lay_out(call.T)) plan.prefer(kAllLayOut);
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.hidden = static_cast<int32_t>(call.H);
  tiling.by_rank.link =
      tile_link(plan, Collective::kDispatchByExpert, steps_of(call.phase, kAnnounce | kTransfer));
  identify(call, tiling.by_rank.link);
  Launch launch =
      dispatch::tile_dispatch(as_dispatch(call), plan.key() == kAllLayOut, tiling.by_rank, plan);

  const convert_dispatch_output::Call convert = as_convert(call);
  Arena shared(16);
  const sorting::Tiling sort =
      sorting::tile_for_resident_blocks(sorting_problem(convert), launch.blocks, plan, shared);
  tiling.regrouping = tile_regrouping(convert, sort, kCopyDepth, plan.platform);
  launch.shared_bytes = std::max(launch.shared_bytes, shared.size());
  plan.launches.push_back(launch);

  const WindowLayout& window = tiling.by_rank.link.window;
  for (const WindowUse& use :
       {window.recv_x.for_no_tensor(), window.recv_scales.for_no_tensor(),
        window.recv_topk_ids.for_no_tensor(), window.recv_topk_weights.for_no_tensor(),
        window.recv_src.for_no_tensor()})
    plan.window_uses.push_back(use);
}

}  // namespace tilemoe::ops::dispatch_by_expert
