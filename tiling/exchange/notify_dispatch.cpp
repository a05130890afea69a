#include "tiling/exchange/notify_dispatch.h"

#include <algorithm>

#include "tiling/exchange/internode/collectives.h"

namespace tilemoe::ops::notify_dispatch {
namespace {

ExactRange exact_range(DType dtype) {
  constexpr uint32_t kLargestFloat16 = 65504;
  return {info(dtype).exact_bits, dtype == DType::kFloat16 ? kLargestFloat16 : kTooMany - 1};
}

}  // namespace

ExactRange describe(const Call& call, const GroupShape& group, CallSignature& signature) {
  const int64_t room =
      WindowLayout::of(group).payload_bytes() - call.rank_size * itemsize(DType::kInt32);
  const int64_t limit = room / itemsize(call.Count) * call.rank_size;
  if (call.send_count > limit) {
    refuse("send_data has ", call.send_count, " elements, but the group's mailboxes hold ", limit);
  }
  const ExactRange exact = exact_range(call.Count);
  if (call.has_token_per_expert && !exact.holds(static_cast<uint32_t>(call.num_tokens))) {
    refuse("num_tokens is ", call.num_tokens, ", which ", name(call.Count), " cannot hold exactly");
  }
  signature[kFieldVariant] = (call.has_token_per_expert ? kSendsTriples : 0) |
                             (call.has_tokens_per_rank ? kSendsRankCounts : 0);
  signature[kFieldDType] = static_cast<int32_t>(call.Count);
  signature[kFieldWidth] = static_cast<int32_t>(call.send_count);
  signature[kFieldExperts] = static_cast<int32_t>(call.E);
  return exact;
}

void tile(const Call& call, Plan& plan) {
  if (internode::spans_nodes(*plan.group)) return internode::tile(call, plan);
  const GroupShape& group = *plan.group;
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.link = tile_link(plan, Collective::kNotifyDispatch, steps_of(call.phase, kAnnounce));
  tiling.exact = describe(call, group, tiling.link.signature);
  tiling.send_count = static_cast<int32_t>(call.send_count);
  tiling.slice = tiling.send_count / group.rank_size;
  tiling.num_tokens = static_cast<int32_t>(call.num_tokens);
  tiling.experts = static_cast<int32_t>(call.E);

  const int32_t waves =
      std::min(exchange_threads(plan.platform) / plan.platform.wave, group.rank_size);
  tiling.peers = Shares::cut(group.rank_size, group.blocks, waves);
  plan.launches.push_back({.blocks = tiling.peers.blocks(), .threads = waves * plan.platform.wave});
}

}  // namespace tilemoe::ops::notify_dispatch
