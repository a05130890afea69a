#include "tiling/exchange/ll_dispatch.h"

#include "tiling/exchange/internode/collectives.h"

namespace tilemoe::ops::ll_dispatch {

void tile(const Call& call, Plan& plan) {
  if (internode::spans_nodes(*plan.group)) return internode::tile(call, plan);
  const int32_t blocks = exchange_blocks(*plan.group, call.blocks);
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.link =
      tile_link(plan, Collective::kLlDispatch, steps_of(call.phase, kAnnounce | kTransfer));
  identify(call, tiling.link);
  tiling.window = LowLatencyWindow::of(*plan.group);

  CallSignature& signature = tiling.link.signature;
  tiling.encoding = Encoding::of(call, plan.platform, signature);
  signature[kFieldIdType] = static_cast<int32_t>(call.Id);
  signature[kFieldWeights] = call.has_topk_weights ? 1 : 0;
  signature[kFieldBlocks] = blocks;

  plan.window_uses.push_back(tiling.window.recv_x.for_tensor(kRecvX));
  plan.window_uses.push_back(tiling.window.recv_scales.for_tensor(kRecvScales));
  plan.window_uses.push_back(tiling.window.recv_topk_ids.for_tensor(kRecvTopkIds));
  plan.window_uses.push_back(tiling.window.recv_topk_weights.for_tensor(kRecvTopkWeights));
  plan.window_uses.push_back(tiling.window.recv_src.for_tensor(kRecvSrc));

  tiling.tokens = static_cast<int32_t>(call.T);
  tiling.experts = static_cast<int32_t>(call.num_experts);
  tiling.words = tiling.tokens / 32 + 1;
  tiling.topk = Divisor::of(call.K);
  tiling.slots = Divisor::of(call.ll_max_tokens);
  tiling.experts_per_rank = Divisor::of(ceil_div(call.num_experts, call.rank_size));
  tiling.pieces_per_row = Divisor::of(tiling.encoding.pieces.per_row);
  tiling.wide_ids = call.Id == DType::kInt64;
  tiling.has_weights = call.has_topk_weights;

  Arena shared(16);
  tiling.shared_windows = shared.add<std::byte*>(call.rank_size);
  tiling.shared_members = shared.add<Members>(call.rank_size * tiling.words);
  plan.launches.push_back({0, blocks, exchange_threads(plan.platform), shared.size()});
}

}  // namespace tilemoe::ops::ll_dispatch
