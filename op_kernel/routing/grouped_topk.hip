#include "tiling/routing/grouped_topk.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/router.h"

namespace tilemoe::ops::grouped_topk {
namespace {

template <class Logit, bool kSmall>
TILEMOE_KERNEL(router::kMaxThreads)
void route(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  grid::take_turn();
  const router::Router<Logit> router(tiling, t.gating_output);
  router.write(kSmall ? router.choose().in_small_groups() : router.choose().in_any_groups(),
               t.topk_weights, t.topk_ids);
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kSmallFp32, kernel_entry<route<float, true>>()},
                                             {kSmallFp16, kernel_entry<route<Half, true>>()},
                                             {kSmallBf16, kernel_entry<route<BFloat16, true>>()},
                                             {kAnyFp32, kernel_entry<route<float, false>>()},
                                             {kAnyFp16, kernel_entry<route<Half, false>>()},
                                             {kAnyBf16, kernel_entry<route<BFloat16, false>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::grouped_topk
