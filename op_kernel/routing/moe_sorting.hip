#include "tiling/routing/moe_sorting.h"

#include "op_kernel/routing/sort.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::moe_sorting {
namespace {

struct Input : sorting::Routes {
  __device__ Input(const Tensors& t, const Tiling& /*tiling*/)
      : Routes{.ids = t.topk_ids, .mask = t.expert_mask} {}
};

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  streaming::zero_bytes(static_cast<std::byte*>(t.moe_buf), tiling.buffer_bytes, grid::thread(),
                        grid::threads());

  const Divisor& topk = tiling.sort.columns;
  const Divisor& block_size = tiling.sort.block_size;
  const sorting::Sort sort(tiling.sort, Input(t, tiling), context.workspace);

  uint16_t* local_ids = block::shared(tiling.local_ids);
  if (t.expert_mask != nullptr) {
    sorting::prefix_sums(
        tiling.sort, tiling.sort.experts, [&](int e) { return t.expert_mask[e] != 0 ? 1 : 0; },
        [&](int e, int32_t kept) { local_ids[e] = static_cast<uint16_t>(kept); });
  }

  sort.place([&](int32_t route, int expert, int32_t rank) {
    const int32_t position = sort.run(expert).start + rank;
    const int32_t token = topk.quotient(route);
    const int32_t k = topk.remainder(route);
    t.sorted_weights[position] = t.topk_weights(token, k);
    t.sorted_token_ids[position] = (k << kTokenBits) + token;
    // The first route of each block_size positions writes their expert.
    if (block_size.remainder(position) != 0) return;
    t.sorted_expert_ids[block_size.quotient(position)] =
        t.expert_mask != nullptr ? local_ids[expert] : expert;
  });
  sort.pad(tiling.positions, [&](int32_t position) {
    t.sorted_token_ids[position] = tiling.padding;
    t.sorted_weights[position] = 0;
  });
  sorting::for_range(block_size.quotient(sort.size()), tiling.blocks,
                     [&](int32_t unused) { t.sorted_expert_ids[unused] = -1; });
  if (grid::thread() == 0) *t.num_valid_ids = sort.size();
}

const sorting::RegisterSort<Tensors, Tiling, Input> kKernels(kOp, kRecount, kernel_entry<place>());

}  // namespace
}  // namespace tilemoe::ops::moe_sorting
