#include "tiling/routing/topk_route.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/general_router.h"

namespace tilemoe::ops::topk_route {
namespace {

static_assert(kFewPerLane == selection::kHandSize);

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

// A narrower op's router, with padding. In a model, the last layer's weights have pushed a kernel's
// code out of the caches, and the general router's then takes four times as long as this.
template <class Logit, bool kFew, class Bias = void>
TILEMOE_KERNEL(router::kMaxThreads)
void route_padded(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  // The experts' first launch may set itself up meanwhile: like every op's first, it touches no
  // memory before its own wait.
  grid::admit_next();
  grid::await_previous();
  const router::Router<Logit, Bias> router(tiling, t.logits, t.correction_bias);
  const int token = least(router.token(), tiling.tokens - 1);
  const bool padded = t.padding != nullptr && t.padding[token];
  const int32_t live_tokens = t.num_tokens != nullptr ? *t.num_tokens : tiling.tokens;
  const router::Route chosen =
      router.route(kFew ? router.choose().of_few() : router.choose().as_tiled());
  const auto [expert, weight] = padded || token >= live_tokens ? router::Route{} : chosen;
  if (!router.writes()) return;
  t.topk_weights.row(token)[wave::lane()] = weight;
  t.topk_ids.as<int32_t>().row(token)[wave::lane()] = expert;
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kInt32, kernel_entry<route_padded<float, true>>(), kFewFp32},
             {kInt32, kernel_entry<route_padded<BFloat16, true>>(), kFewBf16},
             {kInt32, kernel_entry<route_padded<float, false>>(), kAnyFp32},
             {kInt32, kernel_entry<route_padded<BFloat16, false>>(), kAnyBf16},
             {kInt32, kernel_entry<route_padded<float, false, float>>(), kBiasedFp32},
             {kInt32, kernel_entry<route<int32_t>>()},
             {kInt64, kernel_entry<route<int64_t>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::topk_route
