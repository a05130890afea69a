// The owner's half of combine_by_expert: each received row gets the weighted sum of its routes.
//
// The bits are convert_combine_input's. This kernel takes the count of rows from the handle, and
// its waves loop, so that ranks on one device can each keep to their share of the cores.
#include "tiling/exchange/combine_by_expert.h"

#include "op_kernel/exchange/sum.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/rows.h"

namespace tilemoe::ops::combine_by_expert {
namespace {

// A bad handle may give any count. combine then refuses the handle.
__device__ int received_rows(const Tensors& t, const Tiling& tiling) {
  uint32_t rows = 0;
  for (const int source : wave::by_lane(tiling.rank_size))
    rows += t.rank_counts[source * tiling.rank_size + tiling.rank];
  return static_cast<int>(least<uint32_t>(wave::sum(rows), tiling.rows));
}

struct Term {
  int32_t slot = -1;
  float weight = 1;
};

// Lane k gets route k of the row.
__device__ Term term_of(const Tensors& t, const Tiling& tiling, int row) {
  if (row >= tiling.rows || wave::lane() >= tiling.topk) return {};
  return {t.slot_map[int64_t{row} * tiling.topk + wave::lane()],
          t.recv_topk_weights.data == nullptr ? 1 : t.recv_topk_weights(row, wave::lane())};
}

template <class T, class Unit>
__device__ void sum_received(const Tensors& t, const Tiling& tiling, std::byte* sums) {
  const Pieces& pieces = tiling.pieces;
  const Rows<const std::byte> groups = rows_of(t.packed_x, sizeof(T));
  const int64_t row_pitch = t.packed_x.column_stride * sizeof(T);
  Term next = term_of(t, tiling, grid::wave() / pieces.per_row);
  for (const int item : grid::by_wave(received_rows(t, tiling) * pieces.per_row)) {
    const Term term = next;
    next = term_of(t, tiling, (item + grid::waves()) / pieces.per_row);
    const int piece = item % pieces.per_row;
    const int offset = pieces.offset(piece);
    const bool adds = term.slot >= 0 && term.slot < tiling.slots;
    const int32_t slot = adds ? term.slot : 0;
    const std::byte* row =
        groups[tiling.capacity.quotient(slot)] + tiling.capacity.remainder(slot) * row_pitch;
    sum_units<T, kOwnerRows, Unit>(
        wave::ballot(adds), {row + offset, term.weight},
        sums + int64_t{item / pieces.per_row} * pieces.row_bytes + offset, pieces.bytes(piece));
  }
}

template <class T>
TILEMOE_KERNEL(kThreads)
void sum_routes(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  std::byte* sums =
      as_global(tiling.sums.in(tiling.in_window ? context.window : context.workspace));
  const uint64_t alignment = rows_of(t.packed_x, sizeof(T)).alignment() |
                             t.packed_x.column_stride * sizeof(T) | tiling.pieces.row_bytes;
  if (alignment % sizeof(Word) == 0) {
    sum_received<T, Word>(t, tiling, sums);
  } else {
    sum_received<T, T>(t, tiling, sums);
  }
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kPullFloat16, kernel_entry<sum_routes<Half>>()},
                                             {kPullBFloat16, kernel_entry<sum_routes<BFloat16>>()},
                                             {kPullFloat32, kernel_entry<sum_routes<float>>()},
                                             {kPushFloat16, kernel_entry<sum_routes<Half>>()},
                                             {kPushBFloat16, kernel_entry<sum_routes<BFloat16>>()},
                                             {kPushFloat32, kernel_entry<sum_routes<float>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::combine_by_expert
