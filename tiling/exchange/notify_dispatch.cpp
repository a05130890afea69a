#include "tiling/exchange/notify_dispatch.h"

#include <algorithm>

namespace tilemoe::ops::notify_dispatch {
namespace {

ExactRange exact_range(DType dtype) {
  constexpr uint32_t kLargestFloat16 = 65504;
  return {info(dtype).exact_bits, dtype == DType::kFloat16 ? kLargestFloat16 : kTooMany - 1};
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  const GroupShape& group = *plan.group;
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.link = tile_link(plan, Collective::kNotifyDispatch, steps_of(call.phase, kAnnounce));

  const int64_t room =
      tiling.link.window.payload_bytes() - call.rank_size * itemsize(DType::kInt32);
  const int64_t limit = room / itemsize(call.Count) * call.rank_size;
  if (call.send_count > limit) {
    refuse("send_data has ", call.send_count, " elements, but the group's mailboxes hold ", limit);
  }
  tiling.exact = exact_range(call.Count);
  if (call.has_token_per_expert && !tiling.exact.holds(static_cast<uint32_t>(call.num_tokens))) {
    refuse("num_tokens is ", call.num_tokens, ", which ", name(call.Count), " cannot hold exactly");
  }
  tiling.send_count = static_cast<int32_t>(call.send_count);
  tiling.slice = tiling.send_count / group.rank_size;
  tiling.num_tokens = static_cast<int32_t>(call.num_tokens);
  tiling.experts = static_cast<int32_t>(call.E);

  CallSignature& signature = tiling.link.signature;
  signature[kFieldVariant] = (call.has_token_per_expert ? kSendsTriples : 0) |
                             (call.has_tokens_per_rank ? kSendsRankCounts : 0);
  signature[kFieldDType] = static_cast<int32_t>(call.Count);
  signature[kFieldWidth] = tiling.send_count;
  signature[kFieldExperts] = tiling.experts;

  const int32_t waves =
      std::min(exchange_threads(plan.platform) / plan.platform.wave, group.rank_size);
  tiling.peers = Shares::cut(group.rank_size, group.blocks, waves);
  plan.launches.push_back({.blocks = tiling.peers.blocks(), .threads = waves * plan.platform.wave});
}

}  // namespace tilemoe::ops::notify_dispatch
