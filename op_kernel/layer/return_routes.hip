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

// Tells the second GEMM where each route's row goes.
TILEMOE_KERNEL(kRouteThreads)
void address_routes(TILEMOE_IN Tensors /*t*/, TILEMOE_IN AddressRoutesTiling tiling,
                    TILEMOE_IN Context context) {
  grid::take_turn();
  const bool poisoned = load_relaxed(&tiling.control.in(context.window)->poisoned) != 0;
  const Round* round = tiling.round.in(context.workspace);
  const bool in_slots = tiling.arrived == Arrived::kInSlots;
  const int32_t begin = tiling.arrived == Arrived::kInRound ? round->begin : 0;
  const int32_t rows = in_slots ? tiling.most_rows : least(round->end, tiling.most_rows) - begin;
  const int32_t topk = tiling.topk.value;
  for (const int i : grid::by_thread(rows * topk)) {
    const int route = begin * topk + i;
    const int32_t slot =
        tiling.arrived == Arrived::kReceived ? route : tiling.slot_map.in(context.workspace)[route];
    if (slot < 0) continue;
    const int32_t row = tiling.topk.quotient(route);
    const int32_t source = in_slots ? row : tiling.sources.in(context.window)[row];
    const int64_t token = tiling.rank_tokens.remainder(source);
    // A poisoned rank must write nothing to its peers. And only an origin that is in another call
    // than this has more tokens, as the headers will show. Either way the row stays here, unread.
    std::byte* address = tiling.landing.in(context.window);
    if (!poisoned && token < tiling.landing_tokens) {
      std::byte* window = tiling.peers.in(context.window)[tiling.rank_tokens.quotient(source)];
      address = tiling.landing.in(window) +
                (token * topk + tiling.topk.remainder(route)) * tiling.row_bytes;
    }
    tiling.addresses.in(context.workspace)[slot] = address;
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
