// The combine that overlaps the experts: a row returns for each route, and its origin sums them.
//
// An owner may hold any number of routes, but an origin has top-k for each token. So a route's row
// belongs at [token, k] of its origin's landing buffer. The second GEMM stores it straight there,
// and the link carries one tile while the next is multiplied. That needs no flag and no spare core.
// After its last GEMM a rank makes a call of headers alone, as link.h describes. A peer's header
// says that all its earlier launches have ended, and so that its rows have landed.
//
// A landing buffer is free by then. The owner's dispatch read the origin's header, which followed
// whatever used that buffer before: the last layer's sum, or a combine. The low-latency mode's is
// the buffer that ll_combine pulls from, and its dispatch reads every header too.
#include "op_kernel/exchange/link.h"
#include "op_kernel/kernel_table.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {
namespace {

__device__ int32_t arrived_rows(const AddressRoutesTiling& tiling, const Context& context) {
  if (tiling.arrived == Arrived::kInSlots) return tiling.most_rows;
  return least(tiling.round.in(context.workspace)->end, tiling.most_rows);
}

// The experts get a copy of the ids, with only those whose rows have landed. And after a timeout a
// late rank may still write to the window, where a route that appeared then would have no address.
__device__ void copy_ids(const AddressRoutesTiling& tiling, const Context& context) {
  const int32_t topk = tiling.topk.value;
  const Ids ids{{tiling.ids.in(context.window), 1, 0}, tiling.wide_ids};
  const int32_t routes = arrived_rows(tiling, context) * topk;
  for (const int route : grid::by_thread(tiling.most_rows * topk)) {
    const int32_t id = route < routes ? static_cast<int32_t>(ids(route, 0)) : -1;
    tiling.copied_ids.in(context.workspace)[route] =
        id >= tiling.experts.begin && id < tiling.experts.end ? id : -1;
  }
}

// Tells the second GEMM where each route's row goes.
TILEMOE_KERNEL(kRouteThreads)
void address_routes(TILEMOE_IN Tensors /*t*/, TILEMOE_IN AddressRoutesTiling tiling,
                    TILEMOE_IN Context context) {
  grid::take_turn();
  std::byte** addresses = tiling.addresses.in(context.workspace);
  std::byte* unread = tiling.landing.in(context.window);  // In a call that is bound to fail.
  const bool received = tiling.arrived == Arrived::kReceived;
  if (received) copy_ids(tiling, context);

  // A poisoned rank must write nothing to its peers, and its dispatch may have left gaps.
  if (load_relaxed(&tiling.control.in(context.window)->poisoned) != 0) {
    for (const int slot : grid::by_thread(tiling.slots)) addresses[slot] = unread;
    return;
  }
  const int32_t topk = tiling.topk.value;
  const int32_t begin =
      tiling.arrived == Arrived::kInRound ? tiling.round.in(context.workspace)->begin : 0;
  for (const int i : grid::by_thread((arrived_rows(tiling, context) - begin) * topk)) {
    const int route = begin * topk + i;
    const int32_t slot = received ? route : tiling.slot_map.in(context.workspace)[route];
    if (slot < 0) continue;
    const int32_t row = tiling.topk.quotient(route);
    const int32_t source =
        tiling.arrived == Arrived::kInSlots ? row : tiling.sources.in(context.window)[row];
    const int64_t token = tiling.rank_tokens.remainder(source);
    std::byte* window = tiling.peers.in(context.window)[tiling.rank_tokens.quotient(source)];
    const int64_t place = token * topk + tiling.topk.remainder(route);
    // Only an origin that is in another call than this has more tokens. The headers will show that.
    addresses[slot] = token < tiling.landing_tokens
                          ? tiling.landing.in(window) + place * tiling.row_bytes
                          : unread;
  }
}

TILEMOE_KERNEL(kExchangeThreads)
void await_routes(TILEMOE_IN Tensors /*t*/, TILEMOE_IN AwaitRoutesTiling tiling,
                  TILEMOE_IN Context context) {
  const Link link(tiling.link, context);
  link.post_headers({});
  if (link.receive_headers()) link.close();
}

const RegisterEarlyKernels kReturnKernels(
    kOp, {
             {kComposed, kernel_entry<address_routes>(), kAddressRoutes},
             {kComposed, kernel_entry<await_routes>(), kAwaitRoutes},
         });

}  // namespace
}  // namespace tilemoe::ops::moe_layer
