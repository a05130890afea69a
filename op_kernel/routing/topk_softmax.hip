#include "tiling/routing/topk_softmax.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/router.h"

namespace tilemoe::ops::topk_softmax {
namespace {

template <class Logit, bool kFew>
TILEMOE_KERNEL(router::kMaxThreads)
void route(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  grid::take_turn();
  const router::Router<Logit> router(tiling, t.gating_output);
  router.write(kFew ? router.choose().of_few() : router.choose().of_many(), t.topk_weights,
               t.topk_indices);
  if (router.writes()) {
    t.token_expert_indices.row(router.token())[wave::lane()] =
        wave::lane() * tiling.tokens + router.token();
  }
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kFewFp32, kernel_entry<route<float, true>>()},
                                             {kFewFp16, kernel_entry<route<Half, true>>()},
                                             {kFewBf16, kernel_entry<route<BFloat16, true>>()},
                                             {kManyFp32, kernel_entry<route<float, false>>()},
                                             {kManyFp16, kernel_entry<route<Half, false>>()},
                                             {kManyBf16, kernel_entry<route<BFloat16, false>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::topk_softmax
