// Most of a row's routes belong to other ranks. A wave first lists those that have a slot, so that
// all the loads that it has in flight while summing are real ones.
#include "tiling/exchange/convert_combine_input.h"

#include "op_kernel/exchange/rows_in_use.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::convert_combine_input {
namespace {

// A wave compacts the row's routes that have a slot into `terms`, in order of k, and returns how
// many there are.
__device__ int list_terms(const Tensors& t, const Tiling& tiling, int64_t row, Term* terms) {
  const int k = wave::lane();
  const int32_t slot = k < tiling.topk ? t.slot_map[row * tiling.topk + k] : -1;
  const float weight = k < tiling.topk && t.weights.data != nullptr ? t.weights(row, k) : 1.0F;
  const bool adds = slot >= 0 && slot < tiling.slots;
  const wave::Mask adding = wave::ballot(adds);
  wave::sync();  // Every lane is done with the previous list.
  if (adds) {
    const int64_t offset = tiling.capacity.quotient(slot) * t.packed_x.row_stride +
                           tiling.capacity.remainder(slot) * t.packed_x.column_stride;
    terms[count_bits(adding & ((wave::Mask{1} << k) - 1))] = {offset, weight};
  }
  wave::sync();
  return count_bits(adding);
}

// L2 prefetch of slot_map and weights before the PDL wait: the experts' weights have evicted them.
__device__ void prefetch_routes(const Tensors& t, const Tiling& tiling) {
  const int item = streaming::wave_index();
  const int64_t row = item / tiling.pieces.per_row;
  if (row >= tiling.rows || item % tiling.pieces.per_row != 0) return;
  const int bytes = tiling.topk * static_cast<int>(sizeof(int32_t));
  prefetch_bytes(t.slot_map + row * tiling.topk, bytes);
  if (t.weights.data != nullptr && t.weights.column_stride == 1)
    prefetch_bytes(&t.weights(row, 0), bytes);
}

template <class T>
TILEMOE_KERNEL(streaming::kSumResidents)
void sum(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  const Pieces& pieces = tiling.pieces;
  const Rows<std::byte> y = rows_of(t.y, sizeof(T));
  const Rows<const std::byte> groups = rows_of(t.packed_x, sizeof(T));
  const uint64_t alignment =
      groups.alignment() | t.packed_x.column_stride * sizeof(T) | y.alignment() | pieces.row_bytes;
  Term* terms = block::shared(tiling.terms) + wave::index() * tiling.topk;
  const auto addend = [&](int i) {
    const Term term = terms[i];
    return streaming::Addend{groups.data + term.offset * sizeof(T), term.weight};
  };

  prefetch_routes(t, tiling);
  grid::take_turn();
  const int64_t rows = rows_in_use(t.total, tiling.rows);
  streaming::for_each_piece(rows, pieces, [&](int64_t row, int piece) {
    const int count = list_terms(t, tiling, row, terms);
    const int offset = pieces.offset(piece);
    if (alignment % sizeof(Word) == 0) {
      streaming::sum_piece<T, Word>(count, addend, y[row], offset, pieces.bytes(piece));
    } else {
      streaming::sum_piece<T, T>(count, addend, y[row], offset, pieces.bytes(piece));
    }
  });
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kSmallFloat16, kernel_entry<sum<Half>>()},
                                             {kSmallBFloat16, kernel_entry<sum<BFloat16>>()},
                                             {kSmallFloat32, kernel_entry<sum<float>>()},
                                             {kLargeFloat16, kernel_entry<sum<Half>>()},
                                             {kLargeBFloat16, kernel_entry<sum<BFloat16>>()},
                                             {kLargeFloat32, kernel_entry<sum<float>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::convert_combine_input
