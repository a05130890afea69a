// Sums a token's returned routes: in the order of its choices, or by owner.
//
// By owner, it gets the bits that it has when each owner returns one row. There an owner sums its
// routes in the order of the choices, and rounds. combine then adds the owners, in the order in
// which the routes first name them. Here the origin does both.
#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/stream.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {
namespace {

// A lane has one word of this many rows in flight.
constexpr int kRoutesInFlight = 8;

// A token's routes in the order of the sum. Lane i has the i-th.
struct OrderedRoutes {
  int count = 0;
  int choice = 0;
  float weight = 0;
  uint32_t closing = 0;  // A bit for each that is its owner's last, in a sum by owner.
};

__device__ OrderedRoutes ordered_routes(const SumReturnedTiling& tiling, std::byte* workspace,
                                        int64_t token) {
  const int k = least(wave::lane(), tiling.topk - 1);
  const int64_t id = Ids{{tiling.ids.in(workspace), tiling.topk, 1}, tiling.wide_ids}(token, k);
  const float weight = tiling.weights.in(workspace)[token * tiling.topk + k];
  const bool routed = k == wave::lane() && id >= 0 && id < tiling.experts;
  const int rank = routed ? tiling.per_rank.quotient(static_cast<int>(id)) : 0;
  const bool returned = routed && !tiling.failed.contains(rank);
  const int owner = !returned ? -1 : tiling.by_owner ? rank : 0;

  OrderedRoutes routes;
  for (wave::Mask left = wave::ballot(returned); left != 0;) {
    wave::Mask of_owner = wave::ballot(owner == wave::broadcast(owner, wave::first(left)));
    left &= ~of_owner;
    for (; of_owner != 0; of_owner &= of_owner - 1) {
      if (routes.count++ == wave::lane()) routes.choice = wave::first(of_owner);
    }
    if (tiling.by_owner) routes.closing |= 1U << (routes.count - 1);
  }
  routes.weight = wave::shuffle(weight, routes.choice);
  return routes;
}

// A wave sums `bytes` of each route's row.
template <class T, class Unit>
__device__ void sum_ordered(const OrderedRoutes& routes, Rows<const std::byte> rows, std::byte* out,
                            int bytes) {
  using Values = Floats<T, Unit>;
  const int count = bytes / static_cast<int>(sizeof(Unit));
  for (const int base : Stride<int>{0, count, wave::kSize}) {
    const int at = least(base + wave::lane(), count - 1);
    Values total{};
    Values of_owner{};
    for (const int first : Stride<int>{0, routes.count, kRoutesInFlight}) {
      Unit units[kRoutesInFlight]{};
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutesInFlight; ++i) {
        if (first + i >= routes.count) break;
        const std::byte* row = rows[wave::broadcast(routes.choice, first + i)];
        units[i] = reinterpret_cast<const Unit*>(row)[at];
      }
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutesInFlight; ++i) {
        if (first + i >= routes.count) break;
        of_owner.add_scaled(wave::broadcast(routes.weight, first + i), Values::unpack(units[i]));
        if ((routes.closing >> (first + i) & 1) == 0) continue;
        total.add_scaled(1, Values::unpack(of_owner.pack()));
        of_owner = {};
      }
    }
    if (routes.closing == 0) total = of_owner;
    if (base + wave::lane() < count) reinterpret_cast<Unit*>(out)[at] = total.pack();
  }
}

template <class T>
TILEMOE_KERNEL(streaming::kSumResidents)
void sum_returned(TILEMOE_IN Tensors t, TILEMOE_IN SumReturnedTiling tiling,
                  TILEMOE_IN Context context) {
  grid::take_turn();
  const Pieces& pieces = tiling.pieces;
  Rows<std::byte> y = tiling.sums.find(rows_of(t.y, sizeof(T)), context.workspace);
  y.data = as_global(y.data);
  streaming::for_each_piece(tiling.tokens, pieces, [&](int64_t token, int piece) {
    const OrderedRoutes routes = ordered_routes(tiling, context.workspace, token);
    const int offset = pieces.offset(piece);
    const Rows<const std::byte> rows{
        tiling.landing.in(context.window) + token * tiling.topk * pieces.row_bytes + offset,
        pieces.row_bytes};
    if ((y.alignment() | pieces.row_bytes) % sizeof(Word) == 0) {
      sum_ordered<T, Word>(routes, rows, y[token] + offset, pieces.bytes(piece));
    } else {
      sum_ordered<T, T>(routes, rows, y[token] + offset, pieces.bytes(piece));
    }
  });
}

const RegisterEarlyKernels kReturnedSumKernels(
    kOp, {
             {kComposed, kernel_entry<sum_returned<Half>>(), kSumReturnedFp16},
             {kComposed, kernel_entry<sum_returned<BFloat16>>(), kSumReturnedBf16},
         });

}  // namespace
}  // namespace tilemoe::ops::moe_layer
