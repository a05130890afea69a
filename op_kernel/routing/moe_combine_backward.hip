// Each row of grad_x is gathered, and never added to, so its bits do not depend on the schedule.
// Integer atomics link the routes that read a row into a list, in any order. A wave holds a list in
// its lanes and takes the routes in their own order; if the list is too long, it searches all
// routes.
#include "tiling/routing/moe_combine_backward.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/math.h"
#include "op_kernel/routing/stream.h"
#include "op_kernel/vectors.h"

namespace tilemoe::ops::moe_combine_backward {
namespace {

constexpr int64_t kNoRow = -1;

// A list holds each route's complement, so that the earliest is the largest, and 0 ends it.
constexpr uint32_t kEnd = 0;

struct Routes {
  const Tensors& t;
  const Tiling& tiling;

  __device__ int token(int route) const { return route / tiling.topk; }

  __device__ float weight(int route) const {
    return with_float_type(tiling.weights, [&](auto type) {
      return to_float(t.combine_weights.as<decltype(type)>()(token(route), route % tiling.topk));
    });
  }

  __device__ int64_t row(int route) const {
    const int64_t row =
        Ids{t.scatter_index, tiling.wide_indices}(token(route), route % tiling.topk);
    return row >= 0 && row < tiling.rows ? row : kNoRow;
  }

  __device__ int64_t row_read(int route) const { return weight(route) != 0 ? row(route) : kNoRow; }
};

class Readers {
 public:
  __device__ Readers(const Routes& routes, int64_t row, std::byte* workspace)
      : routes_(routes), row_(row), rest_(routes.tiling.heads.in(workspace)[row]) {
    for (int lane = 0; lane < wave::kSize && rest_ != kEnd; ++lane) {
      if (lane == wave::lane()) mine_ = rest_;
      rest_ = routes.tiling.links.in(workspace)[~rest_];
    }
  }

  // The whole wave calls `use(route)` for each, in order.
  template <class Use>
  __device__ void for_each(Use use) const {
    if (rest_ != kEnd) return search(use);
    for (uint32_t next = wave::max(mine_); next != kEnd;
         next = wave::max(mine_ < next ? mine_ : kEnd))
      use(static_cast<int>(~next));
  }

 private:
  template <class Use>
  __device__ void search(Use use) const {
    const int count = routes_.tiling.routes;
    for (const int first : Stride<int>{0, count, wave::kSize}) {
      const int route = first + wave::lane();
      wave::Mask found = wave::ballot(route < count && routes_.row_read(route) == row_);
      for (; found != 0; found &= found - 1) use(first + wave::first(found));
    }
  }

  const Routes& routes_;
  const int64_t row_;
  uint32_t rest_;  // Of the list, past what the lanes hold.
  uint32_t mine_ = kEnd;
};

// Calls `work(Unit{})` with a Word if the rows allow it, and else with one element.
template <class T, class Work>
__device__ void with_unit(uint64_t alignment, Work work) {
  if (alignment % sizeof(Word) == 0) {
    work(Word{});
  } else {
    work(T{});
  }
}

TILEMOE_KERNEL(streaming::kThreads)
void clear(TILEMOE_IN Tensors /*t*/, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int64_t row : grid::by_thread(tiling.rows))
    tiling.heads.in(context.workspace)[row] = kEnd;
}

TILEMOE_KERNEL(streaming::kThreads)
void link_readers(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  uint32_t* heads = tiling.heads.in(context.workspace);
  uint32_t* links = tiling.links.in(context.workspace);
  for (const int route : grid::by_thread(tiling.routes)) {
    const int64_t row = Routes{t, tiling}.row_read(route);
    if (row != kNoRow) links[route] = atomic::exchange(heads + row, ~static_cast<uint32_t>(route));
  }
}

template <class T>
TILEMOE_KERNEL(streaming::kThreads)
void of_rows(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Routes routes{t, tiling};
  const Pieces& pieces = tiling.pieces;
  const Rows<const std::byte> grad_y = rows_of(t.grad_y, sizeof(T));
  const Rows<std::byte> grad_x = rows_of(t.grad_x, sizeof(T));
  with_unit<T>(grad_y.alignment() | grad_x.alignment() | pieces.row_bytes, [&](auto unit) {
    using Unit = decltype(unit);
    streaming::for_each_piece(tiling.rows, pieces, [&](int64_t row, int piece) {
      const Readers readers(routes, row, context.workspace);
      const int offset = pieces.offset(piece);
      const int units = pieces.bytes(piece) / static_cast<int>(sizeof(Unit));
      for (const int first : Stride<int>{0, units, wave::kSize}) {
        const int i = least(first + wave::lane(), units - 1);
        Floats<T, Unit> sum{};
        readers.for_each([&](int route) {
          const auto* from = reinterpret_cast<const Unit*>(grad_y[routes.token(route)] + offset);
          sum.add_scaled(routes.weight(route), Floats<T, Unit>::unpack(from[i]));
        });
        if (first + wave::lane() < units)
          reinterpret_cast<Unit*>(grad_x[row] + offset)[i] = sum.pack();
      }
    });
  });
}

// A lane takes the same vectors wherever the rows lie, so alignment does not change the sum's bits.
template <class T>
TILEMOE_KERNEL(streaming::kThreads)
void of_weights(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  const Routes routes{t, tiling};
  const int columns = tiling.pieces.row_bytes / static_cast<int>(sizeof(T));
  const auto load = [&](const T* row, int column) {
    return Stored<T>::has_words(row, columns) ? Stored<T>::by_words(row, column, columns)
                                              : Stored<T>::by_elements(row, column, columns);
  };
  for (const int route : grid::by_wave(tiling.routes)) {
    const int64_t row = routes.row(route);
    float sum = 0;
    for (const int vector : wave::by_lane(row == kNoRow ? 0 : ceil_div(columns, kVector))) {
      const Stored<T> a = load(t.grad_y.as<T>().row(routes.token(route)), vector * kVector);
      const Stored<T> b = load(t.x.as<T>().row(row), vector * kVector);
      TILEMOE_UNROLL
      for (int j = 0; j < kVector; ++j) sum = fmaf(a[j], b[j], sum);
    }
    sum = wave::sum(sum);
    if (wave::lane() == 0) t.grad_combine_weights[route] = sum;
  }
}

template <class T>
RegisterKernels kernels_of(Key key) {
  return {kOp,
          {
              {key, kernel_entry<clear>(), kClear},
              {key, kernel_entry<link_readers>(), kLink},
              {key, kernel_entry<of_rows<T>>(), kRows},
              {key, kernel_entry<of_weights<T>>(), kWeights},
          }};
}

const RegisterKernels kKernels[] = {kernels_of<Half>(kFloat16), kernels_of<BFloat16>(kBFloat16),
                                    kernels_of<float>(kFloat32)};

}  // namespace
}  // namespace tilemoe::ops::moe_combine_backward
