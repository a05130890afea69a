#include "tiling/exchange/combine.h"

#include <algorithm>

#include "tiling/exchange/internode/collectives.h"

namespace tilemoe::ops::combine {

void tile(const Call& call, Plan& plan) {
  if (internode::spans_nodes(*plan.group)) return internode::tile(call, plan);
  const bool push = plan.key() >= kPushFloat16;
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling.link = tile_link(plan, Collective::kCombine, steps_of(call.phase, sending_steps(push)));

  const int32_t blocks = exchange_blocks(*plan.group, call.blocks);
  CallSignature& signature = tiling.link.signature;
  signature[kFieldVariant] = push ? 1 : 0;
  signature[kFieldDType] = static_cast<int32_t>(call.Row);
  signature[kFieldWidth] = static_cast<int32_t>(call.H);
  signature[kFieldBlocks] = blocks;

  const int64_t row_bytes = call.H * itemsize(call.Row);
  tiling.copy_pieces = Pieces::cut(row_bytes, plan.platform, kCopyDepth);
  tiling.sum_pieces = Pieces::cut(row_bytes, plan.platform, kSumDepth);
  tiling.tokens = static_cast<int32_t>(call.T);
  tiling.topk = static_cast<int32_t>(call.K);
  tiling.rows = static_cast<int32_t>(std::min(call.N, plan.group->max_rows()));
  tiling.weighted = call.has_topk_weights;

  // An atomic work queue lets all waves finish together, which pays once each has many pieces.
  constexpr int64_t kQueuedPiecesPerWave = 16;
  const int32_t waves = blocks * exchange_threads(plan.platform) / plan.platform.wave;
  tiling.queued = call.T * tiling.sum_pieces.per_row > kQueuedPiecesPerWave * waves;

  Arena shared(16);
  tiling.shared_peers = shared.add<Peer>(call.rank_size);
  plan.launches.push_back({0, blocks, exchange_threads(plan.platform), shared.size()});
  if (!push) plan.window_uses.push_back(tiling.link.window.combine_x.for_tensor(kX));
}

}  // namespace tilemoe::ops::combine
