#include "tiling/routing/mask_routes.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"

namespace tilemoe::ops::mask_routes {
namespace {

TILEMOE_KERNEL(streaming::kThreads)
void mask(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  const Ids ids{t.topk_ids, tiling.wide_ids};
  for (const int64_t route : grid::by_thread(tiling.routes)) {
    const int64_t token = route / tiling.topk;
    const int64_t k = route % tiling.topk;
    t.masked[route] = ids(token, k) >= 0 ? t.values(token, k) : 0;
  }
}

const RegisterKernels kKernels(kOp, {{kAny, kernel_entry<mask>()}});

}  // namespace
}  // namespace tilemoe::ops::mask_routes
