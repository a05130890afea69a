#include "tiling/exchange/combine_backward.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::combine_backward {
namespace {

TILEMOE_KERNEL(streaming::kThreads)
void clear_surplus(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  // After a fault the count may be anything.
  const int32_t received = *tiling.received.in(context.workspace);
  const int64_t used = received < 0 ? 0 : least<int64_t>(received, tiling.rows);
  streaming::zero_bytes(static_cast<std::byte*>(t.grad_x) + used * tiling.row_bytes,
                        (tiling.rows - used) * tiling.row_bytes, grid::thread(), grid::threads());
}

const RegisterKernels kKernels(kOp, {{kAny, kernel_entry<clear_surplus>()}});

}  // namespace
}  // namespace tilemoe::ops::combine_backward
