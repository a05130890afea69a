#include "op_kernel/exchange/convert_dispatch_output.h"

#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::convert_dispatch_output {
namespace {

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  assign_slots(t, tiling, context.workspace, [](auto... /*overflow*/) {});
  if (tiling.sort.way == sorting::Way::kRecount) scatter_share(t, tiling);
}

TILEMOE_KERNEL(streaming::kThreads)
void copy(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  streaming::for_each_piece(tiling.rows, tiling.pieces,
                            [&](int64_t row, int piece) { scatter(t, tiling, row, piece); });
}

const sorting::RegisterSort<Tensors, Tiling, Input> kSort(kOp, kSmall, kernel_entry<place>());
const RegisterKernels kKernels(kOp, {
                                        {kLarge, kernel_entry<copy>(), kCopy},
                                        {kLargeScan, kernel_entry<copy>(), kCopy},
                                    });

}  // namespace
}  // namespace tilemoe::ops::convert_dispatch_output
