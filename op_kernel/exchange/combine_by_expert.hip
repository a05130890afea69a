// slot_map has room for the most rows that could arrive. So that convert_combine_input sums only
// those that did, one wave counts them from the handle.
#include "tiling/exchange/combine_by_expert.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"

namespace tilemoe::ops::combine_by_expert {
namespace {

TILEMOE_KERNEL(wave::kSize)
void count_rows(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  uint32_t rows = 0;  // A bad handle may wrap it. combine then refuses the handle.
  for (const int source : wave::by_lane(tiling.rank_size))
    rows += t.rank_counts[source * tiling.rank_size + tiling.rank];
  rows = wave::sum(rows);
  if (wave::lane() == 0) *tiling.total.in(context.workspace) = static_cast<int32_t>(rows);
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kPullFloat16, kernel_entry<count_rows>()},
                                             {kPullBFloat16, kernel_entry<count_rows>()},
                                             {kPullFloat32, kernel_entry<count_rows>()},
                                             {kPushFloat16, kernel_entry<count_rows>()},
                                             {kPushBFloat16, kernel_entry<count_rows>()},
                                             {kPushFloat32, kernel_entry<count_rows>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::combine_by_expert
