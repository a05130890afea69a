// The invariant combine of the normal mode: a row returns for each route, and its origin sums them.
//
// An owner may hold any number of routes, but an origin has top-k for each token. So owners push
// each round's rows to [token, k] of the origins' landing buffers, and wait for nothing. After its
// last round a rank makes a call of headers alone, as link.h describes. A peer's header says that
// all its earlier launches have ended, and so that its rows have landed.
//
// A landing buffer is free by then. The owner's dispatch read the origin's header, which followed
// whatever used that buffer before: the last layer's sum, or a combine.
#include "op_kernel/exchange/link.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/stream.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {
namespace {

TILEMOE_KERNEL(kRouteThreads)
void return_routes(TILEMOE_IN Tensors /*t*/, TILEMOE_IN ReturnRoutesTiling tiling,
                   TILEMOE_IN Context context) {
  grid::take_turn();
  // A poisoned rank must write nothing to its peers.
  if (load_relaxed(&tiling.control.in(context.window)->poisoned) != 0) return;
  const Pieces& pieces = tiling.pieces;
  const Round round = *tiling.round.in(context.workspace);
  const Rows<const std::byte> results{tiling.results.in(context.workspace), pieces.row_bytes};
  streaming::for_each_piece(round.end - round.begin, pieces, [&](int64_t i, int piece) {
    const int64_t row = round.begin + i;
    const int32_t source = tiling.sources.in(context.window)[row];
    const int token = tiling.max_tokens.remainder(source);
    // Only an origin that is in another call than this has more tokens. The headers will show that.
    const bool held = wave::lane() < tiling.topk && token < tiling.landing_tokens;
    const int32_t slot =
        held ? tiling.slot_map.in(context.workspace)[row * tiling.topk + wave::lane()] : -1;
    std::byte* window = tiling.peers.in(context.window)[tiling.max_tokens.quotient(source)];
    const Rows<std::byte> landing{tiling.landing.in(as_global(window)), pieces.row_bytes};
    const int offset = pieces.offset(piece);
    for (wave::Mask left = wave::ballot(slot >= 0); left != 0; left &= left - 1) {
      const int k = wave::first(left);
      const std::byte* from = results[wave::broadcast(slot, k)] + offset;
      std::byte* to = landing[int64_t{token} * tiling.topk + k] + offset;
      with_widest_unit(results.alignment(), [&](auto unit) {
        copy_piece<decltype(unit)>(from, pieces.bytes(piece), [&](auto store) { store(to); });
      });
    }
  });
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
             {kComposed, kernel_entry<return_routes>(), kReturnRoutes},
             {kComposed, kernel_entry<await_routes>(), kAwaitRoutes},
         });

}  // namespace
}  // namespace tilemoe::ops::moe_layer
