#include "tiling/layer/landing.h"

#include "tiling/routing/stream.h"

namespace tilemoe::ops::moe_layer {
namespace {

// The 16-byte words that a lane sums for one look at a token's routes, if tokens fill the device.
constexpr int32_t kLongSumWords = 4;

}  // namespace

Value Landing::addresses(Composer& c, const Arrivals& arrivals) const {
  const Value table = c.scratch(DType::kInt64, {arrivals.slots});
  c.repeat(1, [&](Composer& inner) {
    Plan& plan = inner.plan();
    const WindowLayout window = WindowLayout::of(*plan.group);
    const bool low_latency = arrivals.kind == Arrived::kInSlots;
    plan.make_tiling<AddressRoutesTiling>() = {
        .arrived = arrivals.kind,
        .most_rows = static_cast<int32_t>(arrivals.rows),
        .slots = static_cast<int32_t>(arrivals.slots),
        .wide_ids = arrivals.ids.dtype == DType::kInt64,
        .experts = arrivals.experts,
        .topk = Divisor::of(topk_),
        .row_bytes = static_cast<int32_t>(row_bytes()),
        .landing_tokens = static_cast<int32_t>(tokens_),
        .rank_tokens = Divisor::of(low_latency ? call_.ll_max_tokens : call_.max_tokens),
        .control = window.control,
        .peers = window.peers,
        .sources = window.recv_src,
        .ids = {arrivals.ids.offset},
        .landing = buffer_,
        .round = {arrivals.round.offset},
        .slot_map = {arrivals.slot_map.offset},
        .addresses = {table.offset},
        .copied_ids = {arrivals.copied_ids.offset},
    };
    plan.launches.push_back(launch_for(kAddressRoutes, arrivals.rows * topk_, plan.platform));
  });
  return table;
}

void Landing::sum(Composer& c, const Routes& routes, bool by_owner, const Value& y) const {
  c.repeat(1, [&](Composer& inner) {
    Plan& plan = inner.plan();
    LinkTiling& link = plan.make_tiling<AwaitRoutesTiling>().link;
    link = tile_link(plan, Collective::kMoeLayer, kAllSteps);
    link.signature[kFieldDType] = static_cast<int32_t>(call_.Row);
    plan.window_uses.push_back(buffer_.for_no_tensor());
    plan.launches.push_back({kAwaitRoutes, 1, exchange_threads(plan.platform)});
  });
  c.repeat(1, [&](Composer& inner) {
    Plan& plan = inner.plan();
    const Platform& platform = plan.platform;
    const int64_t tokens = y.shape[0];
    const bool fills = tokens * platform.wave >= int64_t{platform.cores} * streaming::kThreads;
    const Pieces pieces = Pieces::cut(row_bytes(), platform, fills ? kLongSumWords : 1);
    plan.make_tiling<SumReturnedTiling>() = {
        .pieces = pieces,
        .tokens = static_cast<int32_t>(tokens),
        .topk = static_cast<int32_t>(topk_),
        .experts = static_cast<int32_t>(call_.all_experts),
        .per_rank = Divisor::of(call_.per_rank),
        .failed = plan.group->failed,
        .by_owner = by_owner,
        .wide_ids = routes.ids.dtype == DType::kInt64,
        .landing = buffer_,
        .weights = {routes.weights.offset},
        .ids = {routes.ids.offset},
        .sums = RowsAt::of(y),
    };
    const Stage stage = call_.Row == DType::kFloat16 ? kSumReturnedFp16 : kSumReturnedBf16;
    plan.launches.push_back(streaming::launch(stage, tokens * pieces.per_row, platform));
  });
}

}  // namespace tilemoe::ops::moe_layer
