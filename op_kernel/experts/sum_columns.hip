// The launch that sums the rows of each expert's routes, which is the gradient of a bias.
#include "op_kernel/gemm/args.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/register.h"
#include "tiling/experts/training.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

// A block's waves share the routes, and its first wave adds their sums in order.
TILEMOE_KERNEL(kHelperThreads)
void sum_columns(TILEMOE_IN Arguments arguments, TILEMOE_IN SumColumnsTiling tiling,
                 TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const View in = args.view(tiling.in);
  auto* sums = static_cast<Float32x8*>(block::shared_base());
  for (const int i : Stride<int>{block::index(), args.experts() * tiling.spans, block::count()}) {
    const RowTile routes = args.routes_of(i / tiling.spans);
    const int column = (i % tiling.spans * wave::kSize + wave::lane()) * kVector;
    Float32x8 sum{};
    for (const int row : block::by_wave(routes.rows)) {
      const Route route = args.route(routes, row);
      sum.add_scaled(
          tiling.weighted ? args.route_weight(route.index).weight : 1,
          read_floats(in.dtype, in.at(route.token, route.choice), column, tiling.columns));
    }
    sums[block::thread()] = sum;
    block::sync();
    if (wave::index() == 0) {
      for (const int other : Stride<int>{wave::kSize + wave::lane(), block::threads(), wave::kSize})
        sum.add_scaled(1, sums[other]);
      write_floats(DType::kFloat32, args.view(tiling.out).at(routes.expert), column, tiling.columns,
                   sum);
    }
    block::sync();
  }
}

const RegisterForEveryKey kSumColumnsKernel({{kSumColumns, kernel_entry<sum_columns>()}});

}  // namespace
}  // namespace tilemoe::experts
