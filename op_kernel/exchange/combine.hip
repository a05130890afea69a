#include "op_kernel/exchange/combine.h"

#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::combine {
namespace {

// The answer to each received row is that row of x.
template <class T>
struct Copies {
  using Return = RowCopy;

  __device__ explicit Copies(const Tensors& t) : x(rows_of(t.x, sizeof(T))) {}

  Rows<const std::byte> x;

  __device__ const std::byte* from(int row) const { return x[row]; }
  __device__ bool lie_in(const std::byte* buffer) const { return x.data == buffer; }

  __device__ void prefetch(int row, const Pieces& pieces, int piece) const {
    wave::prefetch(x[row] + pieces.offset(piece), pieces.bytes(piece));
  }

  template <class Find>
  __device__ void write(int count, const Pieces& pieces, Find find) const {
    copy_rows(count, pieces, x.alignment(), find);
  }
};

template <class T, Way kWay>
TILEMOE_KERNEL(kExchangeThreads)
void combine(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  prefetch_handle(tensors, tiling.link.rank_size);
  Combine<T, kWay, Copies<T>>(tensors, tiling, context, tensors).process();
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kPullFloat16, kernel_entry<combine<Half, Way::kPull>>()},
             {kPullBFloat16, kernel_entry<combine<BFloat16, Way::kPull>>()},
             {kPullFloat32, kernel_entry<combine<float, Way::kPull>>()},
             {kPushFloat16, kernel_entry<combine<Half, Way::kPush>>()},
             {kPushBFloat16, kernel_entry<combine<BFloat16, Way::kPush>>()},
             {kPushFloat32, kernel_entry<combine<float, Way::kPush>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::combine
