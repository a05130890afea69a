// The launches that sum a GEMM's rows.
#include "op_kernel/gemm/args.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::experts {
namespace {

// The shares are older than the last launch, so they load while that runs.
template <class T, int kRows>
TILEMOE_KERNEL(streaming::kSumResidents)
void sum(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const KernelArgs args(arguments, tiling, context);
  const View in = args.view(tiling.sum.in);
  const View out = args.rows(tiling.sum.out);
  // Tokens that are done stay so: the output may be where their input was.
  const int done = args.repeated_tokens();
  streaming::SumTiling rows = tiling.sum.rows;
  rows.tokens -= done;
  streaming::sum_rows<T, kRows, kManyRows / kRows>(
      rows, {out.at(done), out.strides.outer}, in.alignment(),
      [&](int64_t row, int choice) {
        const int32_t token = done + static_cast<int32_t>(row);
        const RouteWeight route_weight = args.route_weight(token * rows.topk + choice);
        if (!route_weight.routed) return streaming::Addend{};
        return streaming::Addend{in.at(token, choice),
                                 tiling.sum.weighted ? route_weight.weight : 1};
      },
      [] { grid::take_turn(); });
  grid::await_previous();  // In lanes that had nothing to sum.
}

// Routes that are not listed keep what they had.
TILEMOE_KERNEL(streaming::kSumResidents)
void sum_splits(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
                TILEMOE_IN Context context) {
  const KernelArgs args = KernelArgs::in_turn(arguments, tiling, context);
  const int64_t routes = tiling.sum.rows.tokens;
  const int splits = tiling.sum.rows.topk;
  const Pieces& pieces = tiling.sum.rows.pieces;
  streaming::for_each_piece(routes, pieces, [&](int64_t index, int piece) {
    const Route route = args.route(static_cast<int32_t>(index));
    if (!args.route_weight(route.index).routed) return;
    const std::byte* first = args.rows(tiling.sum.in).at(route.token, route.choice);
    streaming::sum_piece<float, float, streaming::kSumRows, sizeof(Word) / sizeof(float)>(
        splits,
        [&](int slice) { return streaming::Addend{first + int64_t{slice} * pieces.row_bytes, 1}; },
        args.rows(tiling.sum.out).at(route.token, route.choice), pieces.offset(piece),
        pieces.bytes(piece));
  });
}

const RegisterFamily kSumKernels(kNarrow, TILEMOE_HAS_HOPPER ? kHopperWide : kWide,
                                 {
                                     {kSumFp16, kernel_entry<sum<Half, streaming::kSumRows>>()},
                                     {kSumBf16, kernel_entry<sum<BFloat16, streaming::kSumRows>>()},
                                     {kSumManyFp16, kernel_entry<sum<Half, kManyRows>>()},
                                     {kSumManyBf16, kernel_entry<sum<BFloat16, kManyRows>>()},
                                     {kSumSplits, kernel_entry<sum_splits>()},
                                 });

}  // namespace
}  // namespace tilemoe::experts
