// Routes that moe_layer makes itself, or adapts for the ops that it calls.
#include "op_kernel/kernel_table.h"
#include "op_kernel/layer/element.h"
#include "op_kernel/platform/loops.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {
namespace {

__device__ bool is_padded(const Tensors& t, int token) {
  return (t.padding != nullptr && t.padding[token]) ||
         (t.num_tokens != nullptr && token >= *t.num_tokens);
}

TILEMOE_KERNEL(kRouteThreads)
void unit_routes(TILEMOE_IN Tensors t, TILEMOE_IN UnitRoutesTiling tiling,
                 TILEMOE_IN Context context) {
  grid::take_turn();
  for (const int token : grid::by_thread(tiling.tokens)) {
    tiling.weights.in(context.workspace)[token] = tiling.weight;
    tiling.ids.in(context.workspace)[token] = is_padded(t, token) ? -1 : 0;
    tiling.rows.in(context.workspace)[token] = token;
  }
}

TILEMOE_KERNEL(kRouteThreads)
void split_routes(TILEMOE_IN Tensors t, TILEMOE_IN SplitRoutesTiling tiling,
                  TILEMOE_IN Context context) {
  grid::take_turn();
  void* ids = tiling.ids.in(context.workspace);
  for (const int route : grid::by_thread(tiling.routes)) {
    const int token = tiling.topk.quotient(route);
    const int k = tiling.topk.remainder(route);
    int64_t id = -1;
    if (!tiling.given) {
      id = static_cast<int32_t*>(ids)[route];
    } else {
      const int64_t at = token * t.topk_weights.row_stride + k * t.topk_weights.column_stride;
      tiling.weights.in(context.workspace)[route] =
          element(t.topk_weights.data, tiling.given_weights, at);
      if (!is_padded(t, token)) id = Ids{t.topk_ids, tiling.wide_ids}(token, k);
    }

    const bool identity = id >= tiling.experts && id < tiling.experts + tiling.identity_experts;
    const bool returns = id >= 0 && id < tiling.experts &&
                         !tiling.failed.contains(tiling.per_rank.quotient(static_cast<int>(id)));
    tiling.identity_slots.in(context.workspace)[route] = identity ? token : -1;
    tiling.slots.in(context.workspace)[route] = returns ? route : -1;
    if (identity) id = -1;
    if (tiling.wide_ids) {
      static_cast<int64_t*>(ids)[route] = id;
    } else {
      static_cast<int32_t*>(ids)[route] = static_cast<int32_t>(id);
    }
  }
}

const RegisterEarlyKernels kRouteKernels(kOp,
                                         {
                                             {kComposed, kernel_entry<unit_routes>(), kUnitRoutes},
                                             {kComposed, kernel_entry<split_routes>(),
                                              kSplitRoutes},
                                         });

}  // namespace
}  // namespace tilemoe::ops::moe_layer
