// With n = x / rms and g = grad_y × scale × factor, a row's gradient is (g - n × mean(g × n)) /
// rms.
#include "tiling/layer/rms_norm_backward.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"
#include "op_kernel/vectors.h"

namespace tilemoe::ops::rms_norm_backward {
namespace {

template <class T>
TILEMOE_KERNEL(streaming::kThreads)
void of_rows(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int row : grid::by_wave(tiling.rows.total)) {
    const T* x = t.x.as<T>().row(row);
    const auto g = [&](int column) {
      const float scale = with_float_type(tiling.scale, [&](auto type) {
        return to_float(static_cast<const decltype(type)*>(t.scale)[column]);
      });
      return to_float(t.grad_y.as<T>().row(row)[column]) * scale * tiling.factor;
    };
    float squares = 0;
    float products = 0;
    for (const int column : wave::by_lane(tiling.columns)) {
      const float value = to_float(x[column]);
      squares = fmaf(value, value, squares);
      products = fmaf(value, g(column), products);
    }
    const auto columns = static_cast<float>(tiling.columns);
    const float inverse = 1 / sqrtf(wave::sum(squares) / columns + tiling.epsilon);
    const float mean = wave::sum(products) * inverse / columns;
    if (wave::lane() == 0) tiling.inverse_rms.in(context.workspace)[row] = inverse;
    for (const int column : wave::by_lane(t.grad_x.data == nullptr ? 0 : tiling.columns)) {
      const float normed = to_float(x[column]) * inverse;
      t.grad_x.as<T>().row(row)[column] = from_float<T>((g(column) - normed * mean) * inverse);
    }
  }
}

template <class T>
TILEMOE_KERNEL(streaming::kThreads)
void of_shares(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const float* inverse_rms = tiling.inverse_rms.in(context.workspace);
  for (const int item : grid::by_thread(tiling.rows.blocks() * tiling.columns)) {
    const Range rows = tiling.rows.of(item / tiling.columns);
    const int column = item % tiling.columns;
    float sum = 0;
    for (int row = rows.begin; row < rows.end; ++row) {
      const float normed = to_float(t.x.as<T>().row(row)[column]) * inverse_rms[row];
      sum = fmaf(to_float(t.grad_y.as<T>().row(row)[column]), normed, sum);
    }
    tiling.sums.in(context.workspace)[item] = sum;
  }
}

TILEMOE_KERNEL(streaming::kThreads)
void total(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int column : grid::by_thread(tiling.columns)) {
    float sum = 0;
    for (int share = 0; share < tiling.rows.blocks(); ++share)
      sum += tiling.sums.in(context.workspace)[share * tiling.columns + column];
    t.grad_scale[column] = sum * tiling.factor;
  }
}

const RegisterKernels kKernels(kOp, {
                                        {kFloat16, kernel_entry<of_rows<Half>>(), kRows},
                                        {kFloat16, kernel_entry<of_shares<Half>>(), kShares},
                                        {kFloat16, kernel_entry<total>(), kTotal},
                                        {kBFloat16, kernel_entry<of_rows<BFloat16>>(), kRows},
                                        {kBFloat16, kernel_entry<of_shares<BFloat16>>(), kShares},
                                        {kBFloat16, kernel_entry<total>(), kTotal},
                                    });

}  // namespace
}  // namespace tilemoe::ops::rms_norm_backward
