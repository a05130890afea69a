#include "tiling/routing/moe_gate_dispatch.h"

#include "op_kernel/routing/select.h"
#include "op_kernel/routing/sort.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::moe_gate_dispatch {
namespace {

TILEMOE_KERNEL(streaming::kThreads)
void choose(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  for (int64_t token = grid::wave(); token < tiling.tokens; token += grid::waves()) {
    const auto key = [&](int expert) {
      return t.gate_logits(token, expert) + (t.corr_bias != nullptr ? t.corr_bias[expert] : 0.0F);
    };
    selection::top(tiling.sort.experts, tiling.topk, key, [&](int k, int expert) {
      const float weight = t.gate_logits(token, expert);
      t.expert_id[token * tiling.topk + k] = expert;
      t.combine_weights[token * tiling.topk + k] = fabsf(weight) < INFINITY ? weight : 0.0F;
    });
  }
}

struct Input : sorting::Routes {
  __device__ Input(const Tensors& t, const Tiling& tiling)
      : Routes{.ids = {t.expert_id, tiling.padded ? 1 : tiling.topk,
                       tiling.padded ? tiling.topk : 1}} {}
};

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  const Divisor& columns = tiling.sort.columns;
  const sorting::Sort sort(tiling.sort, Input(t, tiling), context.workspace);
  int32_t* targets = tiling.targets.in(context.workspace);
  bool* is_empty = tiling.is_empty.in(context.workspace);

  sort.place([&](int32_t route, int expert, int32_t rank) {
    const int32_t token = tiling.padded ? columns.remainder(route) : columns.quotient(route);
    const int32_t k = tiling.padded ? columns.quotient(route) : columns.remainder(route);
    const int32_t first_row = tiling.padded ? expert * tiling.capacity : sort.run(expert).start;
    const bool kept = rank < tiling.capacity;
    targets[token * tiling.topk + k] = kept ? first_row + rank : kDropped;
    t.scatter_index[k * tiling.tokens + token] = kept ? first_row + rank : 0;
    if (!kept) t.combine_weights[token * tiling.topk + k] = 0;
    if (!tiling.padded) is_empty[first_row + rank] = !kept;
  });
  sorting::for_range(0, tiling.padded ? tiling.rows : 0, [&](int32_t row) {
    is_empty[row] = row % tiling.capacity >= sort.run(row / tiling.capacity).count;
  });
  sorting::for_range(0, tiling.sort.experts, [&](int32_t expert) {
    const sorting::Run run = sort.run(expert);
    t.expert_offset[expert] = run.start + run.count;
  });
}

// A wave reads a piece of a token once, and writes it to the row of each route that was kept.
template <class Unit>
__device__ void scatter(const Tiling& tiling, const int32_t* targets, Rows<const std::byte> x,
                        Rows<std::byte> y) {
  streaming::for_each_piece(tiling.tokens, tiling.pieces, [&](int64_t token, int piece) {
    const int offset = tiling.pieces.offset(piece);
    for (int first = 0; first < tiling.topk; first += wave::kSize) {
      const int k = first + wave::lane();
      const int32_t row = k < tiling.topk ? targets[token * tiling.topk + k] : kDropped;
      copy_piece<Unit>(x[token] + offset, tiling.pieces.bytes(piece), [&](auto store) {
        for (wave::Mask kept = wave::ballot(row != kDropped); kept != 0; kept &= kept - 1)
          store(y[wave::broadcast(row, wave::first(kept))] + offset);
      });
    }
  });
}

// Each lane looks at one piece of y, and the wave zeroes those of empty rows.
__device__ void zero_empty_rows(const Tiling& tiling, const bool* is_empty, Rows<std::byte> y) {
  const Pieces& pieces = tiling.pieces;
  const int64_t items = int64_t{tiling.rows} * pieces.per_row;
  const int64_t waves = grid::waves();
  for (int64_t first = streaming::wave_index(); first < items; first += waves * wave::kSize) {
    const int64_t item = first + wave::lane() * waves;
    const auto row = static_cast<int32_t>(item / pieces.per_row);
    const auto piece = static_cast<int32_t>(item % pieces.per_row);
    for (wave::Mask empty = wave::ballot(item < items && is_empty[row]); empty != 0;
         empty &= empty - 1) {
      const int its_piece = wave::broadcast(piece, wave::first(empty));
      streaming::zero_bytes(y[wave::broadcast(row, wave::first(empty))] + pieces.offset(its_piece),
                            pieces.bytes(its_piece), wave::lane(), wave::kSize);
    }
  }
}

TILEMOE_KERNEL(streaming::kThreads)
void copy(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Rows<const std::byte> x = rows_of(t.x, tiling.itemsize);
  const Rows<std::byte> y{static_cast<std::byte*>(t.y), tiling.pieces.row_bytes};
  with_widest_unit(x.alignment() | y.alignment(), [&](auto unit) {
    scatter<decltype(unit)>(tiling, tiling.targets.in(context.workspace), x, y);
  });
  zero_empty_rows(tiling, tiling.is_empty.in(context.workspace), y);
}

const sorting::RegisterSort<Tensors, Tiling, Input> kSort(kOp, kRecount, kernel_entry<place>());
const RegisterKernels kKernels(kOp, {
                                        {kRecount, kernel_entry<choose>(), kSelect},
                                        {kTable, kernel_entry<choose>(), kSelect},
                                        {kScan, kernel_entry<choose>(), kSelect},
                                        {kRecount, kernel_entry<copy>(), kCopy},
                                        {kTable, kernel_entry<copy>(), kCopy},
                                        {kScan, kernel_entry<copy>(), kCopy},
                                    });

}  // namespace
}  // namespace tilemoe::ops::moe_gate_dispatch
