#include "op_kernel/exchange/convert_dispatch_output.h"

#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::convert_dispatch_output {
namespace {

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int row : grid::by_wave(tiling.rows_ahead))
    prefetch_bytes(rows_of(t.x, tiling.itemsize)[row], tiling.pieces.row_bytes);
  grid::take_turn();
  assign_slots(t, tiling, context.workspace, [](auto... /*overflow*/) {});
  if (tiling.sort.way == sorting::Way::kRecount) scatter_share(t, tiling);
}

TILEMOE_KERNEL(kScatterResidents)
void copy(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  grid::take_turn();
  streaming::for_each_piece(tiling.rows, tiling.pieces, [&](int64_t row, int piece) {
    scatter<kScatterDepth>(t, tiling, row, piece);
  });
}

const sorting::RegisterSort<Tensors, Tiling, Input> kSort(kOp, kSmall, kernel_entry<place>());
const RegisterEarlyKernels kKernels(kOp, {
                                             {kLarge, kernel_entry<copy>(), kCopy},
                                             {kLargeScan, kernel_entry<copy>(), kCopy},
                                         });

}  // namespace
}  // namespace tilemoe::ops::convert_dispatch_output
