// The rows of the three dispatches: into the origin's frames, and out of the relays'.
#include "op_kernel/exchange/encoder.h"
#include "op_kernel/exchange/internode/origin.h"
#include "op_kernel/exchange/internode/round.h"
#include "op_kernel/exchange/received.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::internode {
namespace {

// A wave reads a piece of a token once, and stores it in the frame of each of its nodes.
template <bool kQuantises>
TILEMOE_KERNEL(kExchangeThreads)
void pack(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Round round(tiling, context);
  const Encoder<kQuantises> encoder(tiling.encoding, t.x, t.scales);
  const int per_row = tiling.encoding.pieces.per_row;
  for (const int item : grid::by_wave(round.tokens() * per_row)) {
    const int token = round.first_token() + item / per_row;
    const int node = round.node_of(OwnRoutes(t, tiling).owner_by_lane(token));
    const int32_t* places = tiling.places.in(context.window) + item / per_row * tiling.topk;
    std::byte* entry =
        node < 0 ? nullptr : round.entry_of(round.body_for(kOutward, node), places[wave::lane()]);
    const wave::Mask frames = first_of_each(node);
    encoder.send(token, item % per_row, [&](auto visit) {
      for (wave::Mask left = frames; left != 0; left &= left - 1) {
        std::byte* to = as_global(wave::broadcast(entry, wave::first(left)));
        visit(Parcel{to, to + tiling.entry.scales.offset});
      }
    });
  }

  // fetch sees only the tokens that come to its node.
  if (tiling.form != Form::kByExpert || !round.is_first()) return;
  for (const int i : grid::by_thread(tiling.rank_size * tiling.max_tokens * tiling.topk))
    t.slot_map[i] = -1;
}

class Fetch {
 public:
  __device__ Fetch(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors),
        tiling_(tiling),
        round_(tiling, context),
        link_(tiling.link, context),
        starts_(tiling.window.starts.in(context.window)) {}

  __device__ void process() const {
    bool ok = block::all(!link_.poisoned());
    if (ok) {
      if (round_.is_first()) describe();
      round_.for_each_entry(
          [&](int source, int /*number*/, std::byte* entry) { take(source, entry); });
      link_.signal_done();
    }
    if (ok && block::index() == 0) ok = link_.await_done();
    if (ok) return link_.advance();
    if (block::index() == 0) describe_nothing();
  }

 private:
  __device__ int ranks() const { return tiling_.rank_size; }
  __device__ int topk() const { return tiling_.topk; }
  __device__ bool by_expert() const { return tiling_.form == Form::kByExpert; }

  // Where a source's run starts in its expert's group, if there is room. `source` may be R.
  __device__ int start_of(int local, int source) const {
    const int32_t* starts = starts_ + local * ranks();
    return starts[source] - (tiling_.padded ? starts[0] : 0);
  }

  struct Place {
    int32_t group = 0;
    int32_t index = -1;  // -1 if the route ends elsewhere, or was dropped.
  };

  __device__ int64_t row_of(Place place) const {
    return int64_t{place.group} * tiling_.rows + place.index;
  }

  // `local` is the route's expert on this rank, or -1.
  __device__ Place place_of(int source, const Route& route, int local) const {
    if (route.rank != tiling_.rank || (by_expert() && local < 0)) return {};
    const int start = by_expert()                    ? start_of(local, source)
                      : tiling_.form == Form::kSlots ? source * tiling_.max_tokens
                                                     : starts_[source];
    const int64_t index = int64_t{start} + route.index;
    if (index < 0 || index >= tiling_.rows) return {};
    return {tiling_.padded ? local : 0, static_cast<int32_t>(index)};
  }

  // A wave takes what an entry has for this rank. Lane k has route k.
  __device__ void take(int source, std::byte* entry) const {
    const Route route = round_.route_by_lane(entry);
    const int token = *tiling_.entry.token.in(entry);
    if (!wave::any(route.rank == tiling_.rank && token >= 0 && token < tiling_.max_tokens)) return;
    const int origin = source * tiling_.max_tokens + token;
    const int offset = route.expert - tiling_.rank * tiling_.local_experts;
    const int local = offset >= 0 && offset < tiling_.local_experts ? offset : -1;
    if (tiling_.form == Form::kRows && tiling_.lays_out && local >= 0)
      atomic::add(&t_.expert_counts[local], 1);

    const Place place = place_of(source, route, local);
    wave::Mask placed = wave::ballot(place.index >= 0);
    if (placed == 0) return;
    if (by_expert() && place.index >= 0) {
      t_.slot_map[origin * topk() + wave::lane()] = static_cast<int32_t>(row_of(place));
      t_.recv_src[row_of(place)] = origin;
    }
    if (!by_expert()) {
      placed &= ~(placed - 1);  // The first of a token's routes to this rank stands for them all.
      const int64_t row = wave::broadcast(place.index, wave::first(placed));
      if (wave::lane() == 0) t_.recv_src[row] = origin;
      if (wave::lane() < topk()) write_route(row * topk() + wave::lane(), local, route.weight);
    }
    copy(entry, [&](auto visit) {
      for (wave::Mask left = placed; left != 0; left &= left - 1)
        visit(wave::broadcast(place, wave::first(left)));
    });
  }

  __device__ void write_route(int64_t at, int local, float weight) const {
    if (tiling_.has_ids) store_id(t_.recv_topk_ids, tiling_.wide_ids, at, local);
    if (tiling_.has_weights) t_.recv_topk_weights[at] = local >= 0 ? weight : 0.0F;
  }

  template <class ForEachPlace>
  __device__ void copy(std::byte* entry, ForEachPlace for_each_place) const {
    const Rows<std::byte> out{static_cast<std::byte*>(t_.recv_x), tiling_.encoding.row_bytes};
    with_widest_unit(out.alignment(), [&](auto unit) {
      copy_piece<decltype(unit), kRowDepth>(entry, tiling_.encoding.row_bytes, [&](auto store) {
        for_each_place([&](Place to) { store(out[row_of(to)]); });
      });
    });
    const int words = tiling_.encoding.scales;
    for (const int first : Stride<int>{0, words, wave::kSize}) {
      const int64_t i = first + wave::lane();
      const uint32_t scale = i < words ? tiling_.entry.scales.in(entry)[i] : 0;
      for_each_place([&](Place to) {
        const int64_t at = tiling_.transpose_scales
                               ? (int64_t{to.group} * words + i) * tiling_.rows + to.index
                               : row_of(to) * words + i;
        if (i < words) static_cast<uint32_t*>(t_.recv_scales)[at] = scale;
      });
    }
  }

  // The grid writes the counts, and blanks the rows that no token takes.
  __device__ void describe() const {
    if (by_expert()) return describe_runs();
    if (tiling_.form == Form::kSlots) return describe_slots();
    const int arrived = starts_[ranks()];
    const int64_t rows = greatest(least(arrived, tiling_.rows), 0);
    for (const int64_t i : grid::by_thread(tiling_.has_ids ? (tiling_.rows - rows) * topk() : 0))
      store_id(t_.recv_topk_ids, tiling_.wide_ids, rows * topk() + i, -1);
    if (grid::thread() != 0) return;
    *t_.recv_rows = static_cast<int32_t>(rows);
    if (rows < arrived)
      faults::warn(link_, FaultKind::kCapacity, link_.rank(), 0, arrived, tiling_.rows);
  }

  __device__ void describe_slots() const {
    const auto filled = [&](int source) { return starts_[source + 1] - starts_[source]; };
    for (const int i : grid::by_thread(tiling_.rows * topk())) {
      const int slot = i / topk();
      if (slot % tiling_.max_tokens < filled(slot / tiling_.max_tokens)) continue;
      write_route(i, -1, 0);
      if (i % topk() == 0) t_.recv_src[slot] = -1;
    }
    for (const int source : block::by_thread(block::index() == 0 ? ranks() : 0))
      t_.recv_rows[source] = filled(source);
  }

  __device__ void describe_runs() const {
    if (block::index() != 0) return;
    const auto held = [&](int local, int source) {
      return least(start_of(local, source), tiling_.rows);
    };
    for (const int run : block::by_thread(tiling_.local_experts * ranks())) {
      const int local = run / ranks();
      const int source = run % ranks();
      t_.layout_range[run] =
          int64_t{held(local, source)} << 32 | (held(local, source + 1) - held(local, source));
    }
    for (const int local : block::by_thread(tiling_.local_experts)) {
      const int routes = start_of(local, ranks()) - start_of(local, 0);
      const int rows = held(local, ranks()) - held(local, 0);
      t_.expert_counts[local] = rows;
      if (rows < routes)
        faults::warn(link_, FaultKind::kOverflow, link_.rank(), local, routes, rows);
    }
    for (const int source : block::by_thread(ranks()))
      t_.recv_rows[source] = round_.header_from(kOutward, source).tokens;
  }

  // A block empties the outputs, so that kernels after a failed call find nothing to do.
  __device__ void describe_nothing() const {
    for (const int i : block::by_thread(tiling_.form == Form::kRows ? 1 : ranks()))
      t_.recv_rows[i] = 0;
    for (const int i : block::by_thread(t_.expert_counts != nullptr ? tiling_.local_experts : 0))
      t_.expert_counts[i] = 0;
    if (by_expert()) {
      for (const int run : block::by_thread(tiling_.local_experts * ranks()))
        t_.layout_range[run] = 0;
      for (const int i : block::by_thread(ranks() * tiling_.max_tokens * topk()))
        t_.slot_map[i] = -1;
    } else if (tiling_.has_ids) {
      for (const int64_t i : block::by_thread(int64_t{tiling_.rows} * topk()))
        store_id(t_.recv_topk_ids, tiling_.wide_ids, i, -1);
    }
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const Round round_;
  const Link link_;
  const int32_t* starts_;
};

TILEMOE_KERNEL(kExchangeThreads)
void fetch(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  Fetch(tensors, tiling, context).process();
}

const RegisterKernels kDispatchKernels(kKernels,
                                       {
                                           {kAnyDType, kernel_entry<pack<false>>(), kPack},
                                           {kAnyDType, kernel_entry<pack<true>>(), kPackQuantised},
                                           {kAnyDType, kernel_entry<fetch>(), kFetch},
                                       });

}  // namespace
}  // namespace tilemoe::internode
