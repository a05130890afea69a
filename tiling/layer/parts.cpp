#include "tiling/layer/parts.h"

#include <algorithm>

namespace tilemoe::ops::moe_layer {

// The further launches and the GEMMs' second tails take some 50 µs. A block sends 46 GB/s, and
// eight fill an H100's NVLink, so at this size the second part takes about three times that.
bool parts_pay(const Call& call, const Plan& plan, int64_t bound, const Tokens& tokens,
               int64_t topk) {
  constexpr int64_t kBytesPerBlock = 16 << 20;
  constexpr int32_t kBlocksPerLink = 8;
  const GroupShape& group = *plan.group;
  if (call.per_rank < 2) return false;
  if (plan.platform.vendor == Vendor::kCpu) return true;  // The twin is there to test them.
  // Ranks on one device have no link to wait for, unless few blocks stand in for it.
  if (group.one_device && group.blocks >= kBlocksPerLink) return false;
  const int64_t route_bytes = bound * topk * call.D * itemsize(tokens.x.dtype);
  return route_bytes >= kBytesPerBlock * std::min(group.blocks, kBlocksPerLink);
}

// For top-8 on eight ranks, a quarter of the experts need a third of the rows.
int32_t early_experts(const Call& call) { return static_cast<int32_t>(ceil_div(call.per_rank, 4)); }

void send_rows(Composer& c, const Call& call, const Tokens& tokens, const Value& ids,
               const Outputs& routed, Range experts, uint32_t steps) {
  const int64_t row_bytes = call.D * itemsize(tokens.x.dtype);
  const int64_t scales = tokens.scales ? tokens.scales.shape[1] : 0;
  if (scales > c.plan().group->max_scales)
    refuse("a row has ", scales, " scales, but the group's max_scales is ",
           c.plan().group->max_scales);
  c.repeat(1, [&](Composer& inner) {
    Plan& plan = inner.plan();
    Arena shared(16);
    SendRowsTiling& tiling = plan.make_tiling<SendRowsTiling>() = {
        .link = tile_link(plan, Collective::kMoeLayer, steps),
        .experts = experts,
        .pieces = Pieces::cut(row_bytes, plan.platform, kSendRowsDepth),
        .tokens = static_cast<int32_t>(tokens.x.shape[0]),
        .topk = static_cast<int32_t>(ids.shape[1]),
        .per_rank = static_cast<int32_t>(call.per_rank),
        .itemsize = itemsize(tokens.x.dtype),
        .id_words = itemsize(ids.dtype) / 4,
        .scale_count = static_cast<int32_t>(scales),
        .x = RowsAt::of(tokens.x),
        .scales = {tokens.scales.offset},
        .ids = {ids.offset},
        .token_slots = {routed["token_slots_out"].offset},
        .rank_counts = {routed["rank_counts_out"].offset},
        .shared_peers = shared.add<Peer>(call.rank_size),
    };
    const int32_t blocks = exchange_blocks(*plan.group, 0);
    tiling.link.signature[kFieldWidth] = static_cast<int32_t>(call.D);
    tiling.link.signature[kFieldScales] = tiling.scale_count;
    tiling.link.signature[kFieldBlocks] = blocks;
    plan.window_uses.push_back(tiling.link.window.recv_scales.for_no_tensor());
    plan.launches.push_back({kSendRows, blocks, exchange_threads(plan.platform), shared.size()});
  });
}

}  // namespace tilemoe::ops::moe_layer
