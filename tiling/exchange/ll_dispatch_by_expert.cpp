#include "tiling/exchange/ll_dispatch_by_expert.h"

#include <algorithm>

#include "tiling/exchange/internode/collectives.h"

namespace tilemoe::ops::ll_dispatch_by_expert {

static_assert(sorting::kThreads == kExchangeThreads);

void tile(const Call& call, Plan& plan) {
  if (internode::spans_nodes(*plan.group)) return internode::tile(call, plan);
  const int32_t blocks = exchange_blocks(*plan.group, call.blocks);
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.link =
      tile_link(plan, Collective::kLlDispatchByExpert, steps_of(call.phase, kAnnounce | kTransfer));
  identify(call, tiling.link);
  tiling.window = LowLatencyWindow::of(*plan.group);
  tiling.encoding = Encoding::of(call, plan.platform, tiling.link.signature);
  tiling.link.signature[kFieldBlocks] = blocks;

  // Shorter pieces keep more waves busy. But each that a wave takes is a round trip, if there is a
  // link.
  const Pieces halves = Pieces::cut(tiling.encoding.row_bytes, plan.platform, kFetchDepth / 2);
  const int32_t waves = blocks * exchange_threads(plan.platform) / plan.platform.wave;
  tiling.fetch_pieces =
      plan.group->one_device || call.rank_size * call.ll_max_tokens * halves.per_row <= waves
          ? halves
          : Pieces::cut(tiling.encoding.row_bytes, plan.platform, kFetchDepth);
  tiling.first_sender = blocks >= 4 ? 1 : 0;
  tiling.tokens = static_cast<int32_t>(call.T);
  tiling.local_experts = static_cast<int32_t>(call.L);
  tiling.capacity = static_cast<int32_t>(call.C);
  tiling.ranks = Divisor::of(call.rank_size);
  tiling.slots = Divisor::of(call.ll_max_tokens);
  tiling.padded = call.layout == Layout::kPadded;
  tiling.transpose_scales = call.transpose_scales;

  Arena sorting_shared(16);
  tiling.shared_windows = sorting_shared.add<std::byte*>(call.rank_size);
  tiling.sort = sorting::tile_for_one_block(
      {call.T, call.K, call.num_experts, call.Id == DType::kInt64}, plan.platform, sorting_shared);
  Arena shared(16);
  // Keeps the windows, and the sort's wave_sums, which sorting::prefix_sums uses.
  shared.add<std::byte>(tiling.sort.starts.offset);
  tiling.shared_tokens = shared.add<int32_t>(call.rank_size);
  tiling.shared_starts = shared.add<int32_t>(call.L * call.rank_size + 1);
  plan.launches.push_back(
      {0, blocks, exchange_threads(plan.platform), std::max(shared.size(), sorting_shared.size())});
}

}  // namespace tilemoe::ops::ll_dispatch_by_expert
