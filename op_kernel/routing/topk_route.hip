#include "tiling/routing/topk_route.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/general_router.h"

namespace tilemoe::ops::topk_route {
namespace {

template <class Id>
TILEMOE_KERNEL(router::kMaxThreads)
void route(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  grid::take_turn();
  const router::GeneralRouter router(tiling, {t.logits, t.correction_bias, t.expert_scale,
                                              t.given_ids, t.token_ids, t.padding, t.num_tokens});
  const auto [expert, weight] = router.route();
  if (!router.writes()) return;
  t.topk_weights.row(router.token())[wave::lane()] = weight;
  t.topk_ids.as<Id>().row(router.token())[wave::lane()] = expert;
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kInt32, kernel_entry<route<int32_t>>()},
                                             {kInt64, kernel_entry<route<int64_t>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::topk_route
