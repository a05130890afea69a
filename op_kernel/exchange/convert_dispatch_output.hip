// The counting sort gives each route its slot. Its bins are pairs of an expert and a source rank,
// so each bin's run is an entry of layout_range. Then each row is read once, and stored in all its
// slots.
#include "tiling/exchange/convert_dispatch_output.h"

#include "op_kernel/exchange/rows_in_use.h"
#include "op_kernel/routing/sort.h"
#include "op_kernel/routing/stream.h"
#include "op_kernel/rows.h"

namespace tilemoe::ops::convert_dispatch_output {
namespace {

struct Input : sorting::Routes {
  __device__ Input(const Tensors& t, const Tiling& tiling)
      : Routes{.ids = t.topk_ids,
               .origins = {t.src_pos, tiling.max_tokens, static_cast<uint32_t>(tiling.ranks),
                           static_cast<uint32_t>(rows_in_use(t.total, tiling.rows) *
                                                 tiling.sort.columns.value)}} {}
};

// Cuts the sorted routes into groups, each of which keeps as many as it has slots. In an aligned
// group, a gap follows each expert's routes.
class Groups {
 public:
  // All threads of the block construct it together.
  __device__ Groups(const Tiling& tiling, const sorting::Sort& sort)
      : tiling_(tiling), sort_(sort), gaps_(block::shared(tiling.shared_gaps)) {
    if (!aligned()) return;
    sorting::prefix_sums(
        tiling.sort, tiling.local_experts, [&](int expert) { return gap_after(expert); },
        [&](int expert, int32_t gaps) { gaps_[expert] = gaps; });
  }

  __device__ int32_t slot(int bin, int32_t rank) const {
    const int group = tiling_.bins_per_group.quotient(bin);
    const int32_t i = before(bin) - before(first_bin(group)) + rank;
    return i < tiling_.capacity ? group * tiling_.capacity + i : kNoSlot;
  }

  // The grid calls `fill(slot)` once for each slot that no route takes.
  template <class Fill>
  __device__ void pad(Fill fill) const {
    sorting::for_range(0, tiling_.slots, [&](int32_t slot) {
      const int group = tiling_.by_group.quotient(slot);
      const int32_t used = through(first_bin(group + 1) - 1) - before(first_bin(group));
      if (slot - group * tiling_.capacity >= used) fill(slot);
    });
    for (const int expert : grid::by_wave(aligned() ? tiling_.local_experts - 1 : 0)) {
      const int32_t first = through((expert + 1) * tiling_.ranks - 1);
      for (const int i : wave::by_lane(least(gap_after(expert), tiling_.capacity - first)))
        fill(first + i);
    }
  }

  __device__ int32_t routes(int expert) const {
    return sorted_before((expert + 1) * tiling_.ranks) - sorted_before(expert * tiling_.ranks);
  }

  // The slots of bins [first, end) of one expert, cut off at the group's capacity.
  __device__ sorting::Run kept(int first, int end) const {
    const int32_t base = before(first_bin(tiling_.bins_per_group.quotient(first)));
    const int32_t start = least(before(first) - base, tiling_.capacity);
    return {start, least(through(end - 1) - base, tiling_.capacity) - start};
  }

 private:
  __device__ int first_bin(int group) const { return group * tiling_.bins_per_group.value; }

  __device__ bool aligned() const { return tiling_.alignment.value > 1; }

  __device__ int32_t sorted_before(int bin) const {
    return bin < tiling_.sort.experts ? sort_.run(bin).start : sort_.size();
  }

  __device__ int32_t gap_after(int expert) const {
    return tiling_.alignment.round_up(routes(expert)) - routes(expert);
  }

  // The routes and gaps before a bin's first route, and through its last.
  __device__ int32_t before(int bin) const {
    return sort_.run(bin).start + (aligned() ? gaps_[tiling_.bins_per_expert.quotient(bin)] : 0);
  }
  __device__ int32_t through(int bin) const { return before(bin) + sort_.run(bin).count; }

  const Tiling& tiling_;
  const sorting::Sort& sort_;
  int32_t* gaps_;
};

// Writes layout_range, count, dropped, and src_info of the unused slots.
__device__ void describe(const Tensors& t, const Tiling& tiling, const Groups& groups) {
  sorting::for_range(0, tiling.sort.experts, [&](int bin) {
    const auto [start, count] = groups.kept(bin, bin + 1);
    t.layout_range[bin] = int64_t{start} << 32 | count;
  });
  groups.pad([&](int32_t slot) { t.src_info[slot] = -1; });
  if (grid::wave() + 1 < grid::waves()) return;
  int32_t dropped = 0;
  for (const int expert : wave::by_lane(tiling.local_experts)) {
    const int first = expert * tiling.ranks;
    const int32_t kept = groups.kept(first, first + tiling.ranks).count;
    const int32_t routes = groups.routes(expert);
    t.count[expert] = kept;
    dropped += routes - kept;
  }
  dropped = wave::total(dropped);
  if (wave::lane() == 0) *t.dropped = dropped;
}

// A row's slots, one in each lane of a wave.
class Slots {
 public:
  __device__ Slots(const int32_t* of_row, int topk)
      : mine_(wave::lane() < topk ? of_row[wave::lane()] : kNoSlot),
        lanes_(wave::ballot(mine_ != kNoSlot)) {}

  __device__ bool empty() const { return lanes_ == 0; }

  template <class Visit>
  __device__ void each(Visit visit) const {
    for (wave::Mask left = lanes_; left != 0; left &= left - 1)
      visit(wave::broadcast(mine_, wave::first(left)));
  }

 private:
  int32_t mine_;
  wave::Mask lanes_;
};

__device__ void copy_scales(const Tensors& t, const Tiling& tiling, int64_t row,
                            const Slots& slots) {
  for (const int first : Stride<int>{0, tiling.scales, wave::kSize}) {
    const int64_t column = first + wave::lane();
    const uint32_t scale = column < tiling.scales ? t.scales.as<uint32_t>()(row, column) : 0;
    slots.each([&](int32_t slot) {
      const int64_t i = tiling.transpose_scales ? tiling.by_group.remainder(slot) : 0;
      const int64_t step = tiling.transpose_scales ? tiling.capacity : 1;
      if (column < tiling.scales)
        static_cast<uint32_t*>(t.packed_scales)[(slot - i) * tiling.scales + column * step + i] =
            scale;
    });
  }
}

// A wave copies one piece of a row to all the row's slots. A row's scales go with its last piece,
// which is the shortest.
template <int kWords>
__device__ void scatter(const Tensors& t, const Tiling& tiling, int64_t row, int piece) {
  const int topk = tiling.sort.columns.value;
  const Slots slots(t.slot_map + row * topk, topk);
  if (slots.empty()) return;

  const Pieces& pieces = tiling.pieces;
  const int offset = pieces.offset(piece);
  const Rows<const std::byte> from = rows_of(t.x, tiling.itemsize);
  const Rows<std::byte> to{static_cast<std::byte*>(t.packed_x), pieces.row_bytes};
  const auto to_slots = [&](auto store) {
    slots.each([&](int32_t slot) { store(to[slot] + offset); });
  };
  with_widest_unit(from.alignment() | to.alignment(), [&]<class Unit>(Unit /*unit*/) {
    if constexpr (sizeof(Unit) == sizeof(Word)) {
      copy_words<kWords>(from[row] + offset, pieces.bytes(piece), to_slots);
    } else {
      copy_piece<Unit>(from[row] + offset, pieces.bytes(piece), to_slots);
    }
  });
  if (piece + 1 == pieces.per_row) copy_scales(t, tiling, row, slots);
}

// The sort's last stage. It writes every output but the rows and their scales.
__device__ void assign_slots(const Tensors& t, const Tiling& tiling, std::byte* workspace) {
  const sorting::Sort sort(tiling.sort, Input(t, tiling), workspace);
  const Groups groups(tiling, sort);
  sort.place(
      [&](int32_t route, int bin, int32_t rank) {
        const int32_t slot = groups.slot(bin, rank);
        t.slot_map[route] = slot;
        if (slot != kNoSlot) t.src_info[slot] = t.src_pos[tiling.sort.columns.quotient(route)];
      },
      [&](int32_t route) { t.slot_map[route] = kNoSlot; });
  describe(t, tiling, groups);
}

// A block copies its share of the rows. The share must be whole rows, so that the block has
// assigned all their slots itself and needs no grid barrier.
__device__ void scatter_share(const Tensors& t, const Tiling& tiling) {
  block::sync();
  const Divisor& topk = tiling.sort.columns;
  const Range share = tiling.sort.routes.of(block::index());
  const int32_t first_row = topk.quotient(share.begin);
  const int per_row = tiling.pieces.per_row;
  for (const int item : block::by_wave((topk.quotient(share.end) - first_row) * per_row))
    scatter<kCopyDepth>(t, tiling, first_row + item / per_row, item % per_row);
}

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int row : grid::by_wave(tiling.rows_ahead))
    prefetch_bytes(rows_of(t.x, tiling.itemsize)[row], tiling.pieces.row_bytes);
  grid::take_turn();
  assign_slots(t, tiling, context.workspace);
  if (tiling.sort.way == sorting::Way::kRecount) scatter_share(t, tiling);
}

TILEMOE_KERNEL(kScatterResidents)
void copy(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  grid::take_turn();
  streaming::for_each_piece(
      rows_in_use(t.total, tiling.rows), tiling.pieces,
      [&](int64_t row, int piece) { scatter<kScatterDepth>(t, tiling, row, piece); });
}

const sorting::RegisterSort<Tensors, Tiling, Input> kSort(kOp, kSmall, kernel_entry<place>());
const RegisterEarlyKernels kKernels(kOp, {
                                             {kLarge, kernel_entry<copy>(), kCopy},
                                             {kLargeScan, kernel_entry<copy>(), kCopy},
                                         });

}  // namespace
}  // namespace tilemoe::ops::convert_dispatch_output
