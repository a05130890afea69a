#include "tiling/exchange/ll_combine.h"

#include "tiling/exchange/internode/collectives.h"

namespace tilemoe::ops::ll_combine {

void tile(const Call& call, Plan& plan) {
  if (internode::spans_nodes(*plan.group)) return internode::tile(call, plan);
  const GroupShape& group = *plan.group;
  const int32_t blocks = exchange_blocks(group, call.blocks);
  const bool by_expert = call.has_layout_range;
  const int64_t runs = by_expert ? call.L : 1;
  const int64_t row_bytes = call.H * itemsize(call.Row);

  Tiling& tiling = plan.make_tiling<Tiling>();
  const bool push = plan.key() < kPullFloat16;
  tiling.form = by_expert ? Form::kByExpert : call.has_slot_map ? Form::kConverted : Form::kSlots;
  tiling.link = tile_link(plan, Collective::kLlCombine,
                          steps_of(call.phase, push ? kAnnounce | kTransfer : kAnnounce));
  tiling.window = LowLatencyWindow::of(group);
  CallSignature& signature = tiling.link.signature;
  signature[kFieldVariant] = (push ? 1 : 0) + (by_expert ? 2 : 0);
  signature[kFieldDType] = static_cast<int32_t>(call.Row);
  signature[kFieldWidth] = static_cast<int32_t>(call.H);
  signature[kFieldExperts] = static_cast<int32_t>(runs);
  signature[kFieldTopK] = static_cast<int32_t>(call.K);
  signature[kFieldBlocks] = blocks;

  // Once x has been read, a peer that runs ahead may fill ll_dispatch's fixed slots again.
  plan.window_uses.push_back(tiling.window.recv_x.for_tensor(kX));
  plan.window_uses.push_back(tiling.window.recv_topk_weights.for_tensor(kRecvTopkWeights));
  if (!push) {
    const int64_t rows = by_expert ? call.G * call.C : call.rank_size * call.ll_max_tokens;
    if (rows * row_bytes > tiling.window.combine_x.bytes) {
      refuse("pulling needs room for ", rows, " rows, but the group's ll_combine_rows is ",
             group.ll_combine_rows);
    }
    // An owner cannot sum in place, so in the kConverted form not even x may lie in the buffer.
    const int32_t tenant = tiling.form == Form::kConverted ? WindowUse::kNoTensor : int32_t{kX};
    plan.window_uses.push_back(tiling.window.combine_x.for_tensor(tenant));
  }

  const bool owner_sums = tiling.form == Form::kConverted;
  tiling.return_pieces =
      Pieces::cut(row_bytes, plan.platform, owner_sums ? kSumDepth : kReturnDepth);
  tiling.sum_pieces = Pieces::cut(row_bytes, plan.platform, kSumDepth);
  tiling.ranks = Divisor::of(call.rank_size);
  tiling.runs = Divisor::of(runs);
  tiling.tokens = static_cast<int32_t>(call.T);
  tiling.topk = static_cast<int32_t>(call.K);
  tiling.slots = group.ll_max_tokens;
  tiling.rows = static_cast<int32_t>(call.G * call.C);
  tiling.group_rows = call.G == 1 ? 0 : static_cast<int32_t>(call.C);
  tiling.weighted = call.has_topk_weights;

  Arena shared(16);
  tiling.shared_origins = shared.add<Origin>(call.rank_size);
  tiling.shared_runs = shared.add<Run>(call.rank_size * runs);
  if (shared.size() > plan.platform.shared_bytes ||
      runs * int64_t{sizeof(Run)} > tiling.link.window.payload_bytes()) {
    refuse("layout_range has ", runs * call.rank_size, " entries, more than this device can hold");
  }
  plan.launches.push_back({0, blocks, exchange_threads(plan.platform), shared.size()});
}

}  // namespace tilemoe::ops::ll_combine
