#include "tiling/exchange/dispatch.h"

#include "tiling/exchange/internode/collectives.h"

namespace tilemoe::ops::dispatch {

void fill_signature(const Call& call, CallSignature& signature) {
  signature[kFieldVariant] |= call.has_token_slots ? 1 : 0;
  signature[kFieldDType] = static_cast<int32_t>(call.Row);
  signature[kFieldWidth] = static_cast<int32_t>(call.H);
  signature[kFieldExperts] = static_cast<int32_t>(call.num_experts);
  signature[kFieldTopK] = static_cast<int32_t>(call.K);
  signature[kFieldIdType] = call.has_topk_ids ? static_cast<int32_t>(call.Id) : -1;
  signature[kFieldWeights] = call.has_topk_weights ? 1 : 0;
  signature[kFieldScales] = static_cast<int32_t>(call.S);
  signature[kFieldScaleType] = call.has_scales ? static_cast<int32_t>(call.Scale) : -1;
}

void tile(const Call& call, Plan& plan) {
  if (internode::spans_nodes(*plan.group)) return internode::tile(call, plan);
  if (!call.has_token_slots && prefers_all_lay_out(call.T)) plan.prefer(kAllLayOut);
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.link = tile_link(plan, Collective::kDispatch, steps_of(call.phase, kAnnounce | kTransfer));
  identify(call, tiling.link);
  const int32_t blocks = exchange_blocks(*plan.group, call.blocks);
  fill_signature(call, tiling.link.signature);
  tiling.link.signature[kFieldBlocks] = blocks;

  const bool all_lay_out = plan.key() == kAllLayOut;
  Arena shared(16);
  tiling.shared_peers = shared.add<Peer>(call.rank_size);
  tiling.layout =
      dispatch_layout::tile_layout({call.T, call.K, call.num_experts, call.rank_size, call.Id},
                                   all_lay_out ? blocks : 1, shared);
  if (all_lay_out) tiling.layout.add_block_counts(blocks, plan.workspace);
  tiling.itemsize = itemsize(call.Row);
  // A few blocks need all the loads in flight that they can hold. When they fill the device, memory
  // is the limit, and small pieces with an L2 prefetch do better.
  const bool fills_device = 2 * blocks > plan.group->max_blocks;
  tiling.pieces = Pieces::cut(call.H * tiling.itemsize, plan.platform,
                              fills_device ? kSmallDepth : kLargeDepth);
  if (call.H == 0 && call.S == 0) tiling.pieces.per_row = 0;  // Only the routes travel.
  tiling.lookahead = fills_device ? 2 : 0;
  tiling.capacity = static_cast<int32_t>(call.C);
  tiling.id_bytes = call.has_topk_ids ? itemsize(call.Id) : 0;
  tiling.scales = static_cast<int32_t>(call.S);
  tiling.has_weights = call.has_topk_weights;

  plan.launches.push_back({0, blocks, exchange_threads(plan.platform), shared.size()});

  const WindowLayout& window = tiling.link.window;
  plan.window_uses.push_back(window.recv_x.for_tensor(kRecvX));
  plan.window_uses.push_back(window.recv_scales.for_tensor(kRecvScales));
  plan.window_uses.push_back(window.recv_topk_ids.for_tensor(kRecvTopkIds));
  plan.window_uses.push_back(window.recv_topk_weights.for_tensor(kRecvTopkWeights));
  plan.window_uses.push_back(window.recv_src.for_tensor(kRecvSrc));
}

}  // namespace tilemoe::ops::dispatch
