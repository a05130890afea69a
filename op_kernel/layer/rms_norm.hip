// A block takes a row, and reads it twice: the second time from its cache.
#include "tiling/layer/rms_norm.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/layer/element.h"
#include "op_kernel/platform/loops.h"

namespace tilemoe::ops::rms_norm {
namespace {

// The total over the block, in every thread.
__device__ float block_sum(float value, float* of_waves) {
  value = wave::sum(value);
  block::sync();  // Every thread has read the last row's.
  if (wave::lane() == 0) of_waves[wave::index()] = value;
  block::sync();
  float total = 0;
  for (const int i : one_by_one(wave::count())) total += of_waves[i];
  return total;
}

template <class T>
TILEMOE_KERNEL(kThreads)
void norm(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  constexpr int kInFlight = 8;
  grid::take_turn();
  for (const int row : Stride<int>{block::index(), tiling.rows, block::count()}) {
    const T* x = t.x.as<T>().row(row);
    T* y = t.y.as<T>().row(row);
    const auto load = [&](int column) { return to_float(x[column]); };
    float squares = 0;
    load_ahead<kInFlight>(block::by_thread(tiling.columns), load, [&](int /*column*/, float value) {
      squares = fmaf(value, value, squares);
    });
    const float mean =
        block_sum(squares, block::shared(tiling.shared_sums)) / static_cast<float>(tiling.columns);
    const float inverse = 1.0F / sqrtf(mean + tiling.epsilon);
    load_ahead<kInFlight>(
        block::by_thread(tiling.columns),
        [&](int column) {
          return load(column) * inverse * (element(t.scale, tiling.scale, column) * tiling.factor);
        },
        [&](int column, float value) { y[column] = from_float<T>(value); });
  }
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kFloat16, kernel_entry<norm<Half>>()},
                                             {kBFloat16, kernel_entry<norm<BFloat16>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::rms_norm
