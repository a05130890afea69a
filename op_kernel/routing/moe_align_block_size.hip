#include "tiling/routing/moe_align_block_size.h"

#include "op_kernel/routing/sort.h"

namespace tilemoe::ops::moe_align_block_size {
namespace {

struct Input : sorting::Routes {
  __device__ Input(const Tensors& t, const Tiling& /*tiling*/)
      : Routes{.ids = t.topk_ids, .map = t.expert_map} {}
};

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  const Divisor& block_size = tiling.sort.block_size;
  const sorting::Sort sort(tiling.sort, Input(t, tiling), context.workspace);

  sort.place([&](int32_t route, int expert, int32_t rank) {
    const sorting::Run run = sort.run(expert);
    const int32_t position = run.start + rank;
    t.sorted_token_ids[position] = route;
    // The first route of each block_size positions writes their expert and count.
    if (block_size.remainder(position) != 0) return;
    t.experts_ids[block_size.quotient(position)] = expert;
    t.token_nums[block_size.quotient(position)] = run.count - rank;
  });
  sort.pad(tiling.positions,
           [&](int32_t position) { t.sorted_token_ids[position] = tiling.sort.routes.total; });
  sorting::for_range(block_size.quotient(sort.size()), tiling.blocks, [&](int32_t unused) {
    t.experts_ids[unused] = -1;
    t.token_nums[unused] = 0;
  });
  if (grid::thread() == 0) *t.num_tokens_post_pad = sort.size();
}

const sorting::RegisterSort<Tensors, Tiling, Input> kKernels(kOp, kRecount, kernel_entry<place>());

}  // namespace
}  // namespace tilemoe::ops::moe_align_block_size
