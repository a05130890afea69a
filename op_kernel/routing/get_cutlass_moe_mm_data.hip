#include "tiling/routing/get_cutlass_moe_mm_data.h"

#include "op_kernel/routing/sort.h"

namespace tilemoe::ops::get_cutlass_moe_mm_data {
namespace {

struct Input : sorting::Routes {
  __device__ Input(const Tensors& t, const Tiling& /*tiling*/) : Routes{.ids = t.topk_ids} {}
};

__device__ void write_problem(int32_t* sizes, bool swap, int32_t m, int32_t n, int32_t k) {
  sizes[0] = swap ? n : m;
  sizes[1] = swap ? m : n;
  sizes[2] = k;
}

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  const Divisor& topk = tiling.sort.columns;
  const int experts = tiling.sort.experts;
  const sorting::Sort sort(tiling.sort, Input(t, tiling), context.workspace);

  sort.place(
      [&](int32_t route, int expert, int32_t rank) {
        const int32_t position = sort.run(expert).start + rank;
        t.input_permutation[position] = topk.quotient(route);
        t.output_permutation[route] = position;
      },
      [&](int32_t route) {
        const Ids ids{t.topk_ids, tiling.sort.wide_ids};
        const int64_t id = ids(topk.quotient(route), topk.remainder(route));
        t.output_permutation[route] = id == -1 ? sort.size() : -1;
      });
  sorting::for_range(sort.size(), tiling.sort.routes.total,
                     [&](int32_t unused) { t.input_permutation[unused] = -1; });
  sorting::for_range(0, experts, [&](int32_t expert) {
    const sorting::Run run = sort.run(expert);
    t.expert_offsets[expert] = run.start;
    write_problem(t.problem_sizes1 + expert * 3, tiling.swap, run.count, tiling.n1, tiling.k);
    write_problem(t.problem_sizes2 + expert * 3, tiling.swap, run.count, tiling.k, tiling.n);
  });
  if (grid::thread() == 0) t.expert_offsets[experts] = sort.size();

  if (t.blockscale_offsets == nullptr || block::index() + 1 < block::count()) return;
  const int32_t scale_rows = sorting::prefix_sums(
      tiling.sort, experts, [&](int e) { return round_up(sort.run(e).count, kScaleRows); },
      [&](int e, int32_t start) { t.blockscale_offsets[e] = start; });
  if (block::thread() == 0) t.blockscale_offsets[experts] = scale_rows;
}

const sorting::RegisterSort<Tensors, Tiling, Input> kKernels(kOp, kRecount, kernel_entry<place>());

}  // namespace
}  // namespace tilemoe::ops::get_cutlass_moe_mm_data
