// The launches that sum a GEMM's rows of D: a token's routes, or split-K's splits.
#include "op_kernel/exchange/sum.h"
#include "op_kernel/gemm/args.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/routing/stream.h"
#include "tiling/experts/launches.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// An identity expert's route is unrouted to the GEMMs. Its row is the token's own.
__device__ inline streaming::Addend identity_addend(const KernelArgs& args, const SumTiling& tiling,
                                                    Route route) {
  if (!args.is_identity(route, tiling.identity_experts)) return {};
  return {args.rows(tiling.x).at(route.token), args.topk_weight(route)};
}

__device__ inline const std::byte* row_of(const View& in, const SumTiling& tiling, Route route,
                                          RouteWeight weight) {
  return tiling.in.sorted ? in.at(0, weight.position) : in.at(route.token, route.choice);
}

// Each wave discards the pieces that it has summed, of the tokens from `first_token` on.
__device__ inline void discard_rows(const KernelArgs& args, const SumTiling& tiling,
                                    int first_token) {
  const View in = args.view(tiling.in);
  const streaming::SumTiling& rows = tiling.rows;
  wave::sync();
  streaming::for_each_piece(rows.tokens - first_token, rows.pieces, [&](int64_t row, int piece) {
    const int32_t token = first_token + static_cast<int32_t>(row);
    for (const int choice : wave::by_lane(rows.topk)) {
      const Route route{token * rows.topk + choice, token, choice};
      const RouteWeight weight = args.route_weight(route.index);
      if (!weight.routed) continue;
      discard_bytes(row_of(in, tiling, route, weight) + rows.pieces.offset(piece),
                    rows.pieces.bytes(piece));
    }
  });
}

// A few tokens would wait for code that they do not use, so each of these has kernels of its own.
enum class Extra { kNone, kIdentity, kDiscards };

// Each token's rows, weighted, in the order of its choices. The route weights are older than the
// previous launch, so they load before the PDL wait.
template <class T, int kRows, Extra kExtra = Extra::kNone>
TILEMOE_KERNEL(kExtra == Extra::kIdentity ? 2 * streaming::kThreads : streaming::kSumResidents)
void sum_routes(TILEMOE_IN Arguments arguments, TILEMOE_IN SumTiling tiling,
                TILEMOE_IN Context context) {
  constexpr bool kIdentity = kExtra == Extra::kIdentity;
  grid::acquire_earlier();
  const KernelArgs args(arguments, tiling.schedule, context);
  const View in = args.view(tiling.in);
  const View out = args.rows(tiling.out);
  // Tokens that an earlier chunk finished are skipped: with out=x, their input is gone.
  const int done = args.repeated_tokens();
  streaming::SumTiling rows = tiling.rows;
  rows.tokens -= done;
  streaming::sum_rows<T, kRows, kManyRows / kRows>(
      rows, {out.at(done), out.strides.outer},
      in.alignment() | (kIdentity ? args.rows(tiling.x).alignment() : 0),
      [&](int64_t row, int choice) {
        const int32_t token = done + static_cast<int32_t>(row);
        const Route route{token * rows.topk + choice, token, choice};
        const RouteWeight route_weight = args.route_weight(route.index);
        if (!route_weight.routed)
          return kIdentity ? identity_addend(args, tiling, route) : streaming::Addend{};
        return streaming::Addend{row_of(in, tiling, route, route_weight),
                                 tiling.weighted ? route_weight.weight : 1};
      },
      [] { grid::take_turn(); });
  grid::await_previous();  // For the lanes that had nothing to sum.
  if constexpr (kExtra == Extra::kDiscards) discard_rows(args, tiling, done);
}

// The same where most routes are another rank's, as after a dispatch. Each lane looks up one route,
// so that all the loads in flight are of rows that are there.
template <class T>
TILEMOE_KERNEL(streaming::kSumResidents)
void sum_sparse_routes(TILEMOE_IN Arguments arguments, TILEMOE_IN SumTiling tiling,
                       TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const View in = args.view(tiling.in);
  const View out = args.rows(tiling.out);
  const Pieces& pieces = tiling.rows.pieces;
  const int done = args.repeated_tokens();
  const int choice = wave::lane();
  streaming::for_each_piece(tiling.rows.tokens - done, pieces, [&](int64_t row, int piece) {
    const int32_t token = done + static_cast<int32_t>(row);
    RouteWeight route{};
    if (choice < tiling.rows.topk) route = args.route_weight(token * tiling.rows.topk + choice);
    const int offset = pieces.offset(piece);
    const Addend addend{row_of(in, tiling, {0, token, route.routed ? choice : 0}, route) + offset,
                        tiling.weighted ? route.weight : 1};
    sum_piece<T, kOwnerRows>(wave::ballot(route.routed), addend, out.at(token) + offset,
                             pieces.bytes(piece),
                             in.alignment() | out.alignment() | pieces.row_bytes);
  });
}

// Each route's splits, in order. The output rows of unrouted routes are left as they were.
TILEMOE_KERNEL(streaming::kSumResidents)
void sum_splits(TILEMOE_IN Arguments arguments, TILEMOE_IN SumTiling tiling,
                TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const int64_t routes = tiling.rows.tokens;
  const int splits = tiling.rows.topk;
  const Pieces& pieces = tiling.rows.pieces;
  streaming::for_each_piece(routes, pieces, [&](int64_t index, int piece) {
    const Route route = args.route(static_cast<int32_t>(index));
    if (!args.route_weight(route.index).routed) return;
    const std::byte* first = args.rows(tiling.in).at(route.token, route.choice);
    streaming::sum_piece<float, float, streaming::kSumRows, sizeof(Word) / sizeof(float)>(
        splits,
        [&](int split) { return streaming::Addend{first + int64_t{split} * pieces.row_bytes, 1}; },
        args.rows(tiling.out).at(route.token, route.choice), pieces.offset(piece),
        pieces.bytes(piece));
  });
}

const RegisterForEveryKey kSumKernels({
    {kSumFp16, kernel_entry<sum_routes<Half, streaming::kSumRows>>()},
    {kSumBf16, kernel_entry<sum_routes<BFloat16, streaming::kSumRows>>()},
    {kSumManyFp16, kernel_entry<sum_routes<Half, kManyRows>>()},
    {kSumManyBf16, kernel_entry<sum_routes<BFloat16, kManyRows>>()},
    {kSumIdentityFp16, kernel_entry<sum_routes<Half, streaming::kSumRows, Extra::kIdentity>>()},
    {kSumIdentityBf16, kernel_entry<sum_routes<BFloat16, streaming::kSumRows, Extra::kIdentity>>()},
    {kSumDiscardingFp16, kernel_entry<sum_routes<Half, streaming::kSumRows, Extra::kDiscards>>()},
    {kSumDiscardingBf16,
     kernel_entry<sum_routes<BFloat16, streaming::kSumRows, Extra::kDiscards>>()},
    {kSumSparseFp16, kernel_entry<sum_sparse_routes<Half>>()},
    {kSumSparseBf16, kernel_entry<sum_sparse_routes<BFloat16>>()},
    {kSumSplits, kernel_entry<sum_splits>()},
});

}  // namespace
}  // namespace tilemoe::experts
