#include "tiling/routing/biased_grouped_topk.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/router.h"

namespace tilemoe::ops::biased_grouped_topk {
namespace {

template <class Logit, class Bias, bool kSmall>
TILEMOE_KERNEL(router::kMaxThreads)
void route(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  grid::take_turn();
  const router::Router<Logit, Bias> router(tiling, t.gating_output, t.correction_bias);
  router.write(kSmall ? router.choose().in_small_groups() : router.choose().in_any_groups(),
               t.topk_weights, t.topk_ids);
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kSmallFp32, kernel_entry<route<float, float, true>>()},
             {kSmallFp16, kernel_entry<route<Half, float, true>>()},
             {kSmallBf16, kernel_entry<route<BFloat16, float, true>>()},
             {kSmallAllFp16, kernel_entry<route<Half, Half, true>>()},
             {kSmallAllBf16, kernel_entry<route<BFloat16, BFloat16, true>>()},
             {kAnyFp32, kernel_entry<route<float, float, false>>()},
             {kAnyFp16, kernel_entry<route<Half, float, false>>()},
             {kAnyBf16, kernel_entry<route<BFloat16, float, false>>()},
             {kAnyAllFp16, kernel_entry<route<Half, Half, false>>()},
             {kAnyAllBf16, kernel_entry<route<BFloat16, BFloat16, false>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::biased_grouped_topk
