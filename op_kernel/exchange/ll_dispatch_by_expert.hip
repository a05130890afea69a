// A row's place depends on every earlier source's counts, which a sender cannot know without a
// round trip. So the receiver pulls the rows. Each rank puts its tokens in its own outbox. To every
// rank's inbox it pushes each route's index among those to its expert, and the counts of that
// rank's experts. After the done flags, a wave of the receiver reads a piece of a token once and
// stores it in the final row of each of its routes here, in the caller's own tensor.
//
// Reads across the link. Flags, headers, counts and routes lie in the reader's window, so only rows
// and scales are read from a peer. All loads of a piece and of its scales are issued before the
// first is awaited, so a piece costs one round trip. An fp8 token of up to 8,192 columns is one
// piece. 128 of them from each of 8 ranks are at most 1,024 pieces for the 512 waves of 32 blocks:
// two round trips, one after the other.
//
// A header's payload is the sender's number of tokens.
#include "tiling/exchange/ll_dispatch_by_expert.h"

#include "op_kernel/exchange/encoder.h"
#include "op_kernel/exchange/link.h"
#include "op_kernel/exchange/slot.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/routing/sort.h"

namespace tilemoe::ops::ll_dispatch_by_expert {
namespace {

// The pieces of x that this wave puts in the outbox.
__device__ Stride<int> pieces_to_send(const Tiling& tiling) {
  const int sender = block::index() - tiling.first_sender;
  const int senders = block::count() - tiling.first_sender;
  if (sender < 0) return {};
  return {wave::index() * senders + sender, tiling.tokens * tiling.encoding.pieces.per_row,
          senders * wave::count()};
}

template <bool kQuantises>
__device__ void prefetch(const Tensors& t, const Tiling& tiling, int item) {
  const int per_row = tiling.encoding.pieces.per_row;
  Encoder<kQuantises>(tiling.encoding, t.x, t.scales).prefetch(item / per_row, item % per_row);
}

template <bool kQuantises>
class Dispatch {
 public:
  __device__ Dispatch(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors),
        tiling_(tiling),
        outbox_(tiling.window.outbox),
        inbox_(tiling.window.inbox),
        link_(tiling.link, context),
        windows_(block::shared(tiling.shared_windows)),
        tokens_(block::shared(tiling.shared_tokens)),
        starts_(block::shared(tiling.shared_starts)) {}

  // For sm_80 nvcc would make this a call, which needs local memory.
  __attribute__((always_inline)) __device__ inline void process() const {
    // The windows' addresses load along with the epoch.
    for (const int peer : block::by_thread(link_.ranks()))
      windows_[peer] = link_.window_of(link_.failed(peer) ? link_.rank() : peer);
    bool ok = block::all(!link_.poisoned());
    // The last block posts the headers, since block 0 has the routes to sort.
    if (link_.runs(kAnnounce) && block::index() == block::count() - 1) {
      const Identity identity(tiling_.link, t_.layer_id, nullptr, t_.dispatch_id);
      link_.post({0, link_.ranks()}, identity, [&](int /*peer*/, void* payload) {
        if (wave::lane() == 0) *static_cast<int32_t*>(payload) = tiling_.tokens;
      });
    }
    if (link_.runs(kTransfer) && ok) {
      if (grid::thread() == 0) link_.control().next_item = grid::waves();
      if (block::index() == 0) send_routes();
      fill_outbox();
      link_.signal_done();
    }
    if (!link_.runs(kFinish)) return;

    ok = ok && read_headers() && link_.await_done();
    if (!ok) {
      if (block::index() == 0) report_nothing();
      return;
    }
    const Slot first_routes = routes_of(item_at(grid::wave()));  // Loads along with the counts.
    find_starts();
    fetch(first_routes);
    describe_layout();
    link_.close();
  }

 private:
  __device__ int topk() const { return tiling_.sort.columns.value; }
  __device__ int runs() const { return tiling_.local_experts * link_.ranks(); }
  __device__ int first_expert() const { return link_.rank() * tiling_.local_experts; }
  __device__ int map_entries() const { return link_.ranks() * tiling_.slots.value * topk(); }

  __device__ std::byte* outbox_in(std::byte* window) const {
    return tiling_.window.outboxes.in(as_global(window), link_.epoch);
  }

  __device__ std::byte* inbox_in(std::byte* window) const {
    return tiling_.window.inboxes.in(as_global(window), link_.epoch);
  }

  __device__ uint64_t* routes_from(int source, std::byte* window) const {
    return inbox_.routes.in(inbox_in(window)) + source * tiling_.slots.value * topk();
  }

  __device__ int32_t* counts_from(int source, std::byte* window) const {
    return inbox_.counts.in(inbox_in(window)) + source * tiling_.local_experts;
  }

  __device__ void send_routes() const {
    const sorting::Sort sort(tiling_.sort, {.ids = t_.topk_ids}, link_.context.workspace);
    const auto note = [&](int32_t route, Slot slot) {
      load_ahead<8>(
          one_by_one(link_.ranks()), [&](int peer) { return windows_[peer]; },
          [&](int /*peer*/, std::byte* window) {
            routes_from(link_.rank(), window)[route] = bit_cast<uint64_t>(slot);
          });
      slot.store(t_.token_slots, route);
    };
    sort.place([&](int32_t route, int expert, int32_t index) { note(route, {expert, index}); },
               [&](int32_t route) {
                 note(route, {});
                 report_if_bad(route);
               });
    for (const int peer : block::by_wave(link_.ranks())) {
      for (const int local : wave::by_lane(link_.failed(peer) ? 0 : tiling_.local_experts)) {
        const int expert = peer * tiling_.local_experts + local;
        counts_from(link_.rank(), windows_[peer])[local] =
            expert < tiling_.sort.experts ? sort.run(expert).count : 0;
      }
    }
    link_.mark(kLaidOut);
  }

  __device__ void report_if_bad(int route) const {
    const int token = tiling_.sort.columns.quotient(route);
    const int64_t id = Ids{t_.topk_ids, tiling_.sort.wide_ids}(token, route - token * topk());
    if (id != -1)
      faults::warn(link_, FaultKind::kBadId, link_.rank(), token, id, tiling_.sort.experts);
  }

  __device__ void fill_outbox() const {
    std::byte* outbox = outbox_in(link_.context.window);
    const Encoding& encoding = tiling_.encoding;
    const Encoder<kQuantises> encoder(encoding, t_.x, t_.scales);
    const int per_row = encoding.pieces.per_row;
    const Stride<int> items = pieces_to_send(tiling_);
    for (const int item : items) {
      const int token = item / per_row;
      if (item + items.step < items.limit) prefetch<kQuantises>(t_, tiling_, item + items.step);
      encoder.send(token, item % per_row, [&](auto visit) {
        visit(parcel_at(encoding, outbox_.x.in(outbox), outbox_.scales.in(outbox), token));
      });
    }
  }

  // A failed rank's header is blank, so it sends no tokens.
  __device__ bool read_headers() const {
    return link_.receive_all([&](int source, const void* payload) {
      if (wave::lane() == 0) tokens_[source] = *static_cast<const int32_t*>(payload);
      return FaultCause{};
    });
  }

  // A run is one source's routes to one local expert. Fills `starts_` with each run's first row in
  // the packed layout, by a prefix sum of the sources' counts.
  __device__ void find_starts() const {
    const int32_t total = sorting::prefix_sums(
        tiling_.sort, runs(),
        [&](int run) {
          const int source = tiling_.ranks.remainder(run);
          const int local = tiling_.ranks.quotient(run);
          return tokens_[source] > 0 ? counts_from(source, link_.context.window)[local] : 0;
        },
        [&](int run, int32_t start) { starts_[run] = start; });
    if (block::thread() == 0) starts_[runs()] = total;
    block::sync();
  }

  // Where a source's run starts in its expert's group, if there is room. `source` may be R.
  __device__ int start_of(int local, int source) const {
    const int32_t* starts = starts_ + local * link_.ranks();
    return starts[source] - (tiling_.padded ? starts[0] : 0);
  }

  struct Place {
    int32_t group = 0;
    int32_t index = -1;  // -1 if the route ends elsewhere, or was dropped.
  };

  __device__ Place place_of(int source, Slot route) const {
    const int local = route.rank - first_expert();
    if (local < 0 || local >= tiling_.local_experts) return {};
    const int index = start_of(local, source) + route.index;
    return {tiling_.padded ? local : 0, index < tiling_.capacity ? index : -1};
  }

  __device__ int row_of(Place place) const { return place.group * tiling_.capacity + place.index; }

  // One piece of a source's token. Items interleave the sources, starting with this rank, so that
  // the ranks do not all read from one peer at once.
  struct Item {
    int source;
    int token;
    int piece;
  };

  __device__ Item item_at(int item) const {
    const int per_row = tiling_.fetch_pieces.per_row;
    const int turn = item / per_row;
    return {tiling_.ranks.remainder(turn + link_.rank()), tiling_.ranks.quotient(turn),
            item % per_row};
  }

  __device__ bool was_sent(Item item) const { return item.token < tokens_[item.source]; }

  // Lane k gets route k of the item's token.
  __device__ Slot routes_of(Item item) const {
    if (!was_sent(item) || wave::lane() >= topk()) return {};
    return bit_cast<Slot>(
        routes_from(item.source, link_.context.window)[item.token * topk() + wave::lane()]);
  }

  // A wave claims its next piece from the atomic work queue as it starts on one. Claiming further
  // ahead would leave some waves with several when the others have run out.
  __device__ void fetch(Slot routes) const {
    uint32_t longest = 0;
    for (const int source : wave::by_lane(link_.ranks()))
      longest = greatest<uint32_t>(longest, tokens_[source]);
    const int items =
        static_cast<int>(wave::max(longest)) * link_.ranks() * tiling_.fetch_pieces.per_row;
    const bool claims = wave::lane() == 0 && items > grid::waves();

    for (int i = grid::wave(); i < items;) {
      const int claimed = claims ? atomic::add(&link_.control().next_item, 1) : items;
      const Item item = item_at(i);
      const Place place = place_of(item.source, routes);
      if (item.piece == 0 && was_sent(item)) map_routes(item, place);
      fetch_piece(item, place);
      i = wave::broadcast(claimed, 0);
      routes = routes_of(item_at(i));
    }
  }

  // A wave writes a token's slot_map and src_info. Lane k has the place of route k.
  __device__ void map_routes(Item item, Place place) const {
    const int origin = item.source * tiling_.slots.value + item.token;
    if (wave::lane() < topk())
      t_.slot_map[origin * topk() + wave::lane()] = place.index < 0 ? -1 : row_of(place);
    if (place.index >= 0) t_.src_info[row_of(place)] = origin;
  }

  // A wave copies a piece from its source's outbox to all its places. Lane k has that of route k.
  __device__ void fetch_piece(Item item, Place place) const {
    const wave::Mask here = wave::ballot(place.index >= 0);
    if (here == 0) return;
    const auto for_each_place = [&](auto visit) {
      for (wave::Mask left = here; left != 0; left &= left - 1)
        visit(wave::broadcast(place, wave::first(left)));
    };

    const Pieces& pieces = tiling_.fetch_pieces;
    const Rows<std::byte> out{static_cast<std::byte*>(t_.recv_x), pieces.row_bytes};
    const int offset = pieces.offset(item.piece);
    std::byte* outbox = outbox_in(windows_[item.source]);
    const Parcel from =
        parcel_at(tiling_.encoding, outbox_.x.in(outbox), outbox_.scales.in(outbox), item.token);
    // The scales travel with the last piece, and are in flight beside it.
    const int scale_count = item.piece == pieces.per_row - 1 ? tiling_.encoding.scales : 0;
    Scales scales = load_scales(from, 0, scale_count);
    const auto targets = [&](auto store) {
      for_each_place([&](Place to) { store(out[row_of(to)] + offset); });
    };
    const int bytes = pieces.bytes(item.piece);
    with_widest_unit(out.alignment(), [&]<class Unit>(Unit) {
      if constexpr (std::is_same_v<Unit, Word>) {
        copy_words<kFetchDepth>(from.row + offset, bytes, targets);
      } else {
        copy_piece<Unit>(from.row + offset, bytes, targets);
      }
    });
    for (const int first : Stride<int>{0, scale_count, Scales::kCount}) {
      for_each_place([&](Place to) { store_scales(scales, first, to); });
      scales = load_scales(from, first + Scales::kCount, scale_count);
    }
  }

  // A lane's share of kCount consecutive scales of a row.
  struct Scales {
    static constexpr int kCount = kFetchScales * wave::kSize;
    uint32_t words[kFetchScales];
  };

  __device__ static Scales load_scales(Parcel from, int first, int end) {
    Scales scales{};
    TILEMOE_UNROLL
    for (int i = 0; i < kFetchScales; ++i) {
      const int column = first + i * wave::kSize + wave::lane();
      if (column < end) scales.words[i] = reinterpret_cast<const uint32_t*>(from.scales)[column];
    }
    return scales;
  }

  __device__ void store_scales(const Scales& scales, int first, Place to) const {
    const int64_t columns = tiling_.encoding.scales;
    TILEMOE_UNROLL
    for (int i = 0; i < kFetchScales; ++i) {
      const int column = first + i * wave::kSize + wave::lane();
      const int64_t at = tiling_.transpose_scales
                             ? (to.group * columns + column) * tiling_.capacity + to.index
                             : row_of(to) * columns + column;
      if (column < columns) static_cast<uint32_t*>(t_.recv_scales)[at] = scales.words[i];
    }
  }

  __device__ void describe_layout() const {
    for (const int i : grid::by_thread(map_entries())) {
      const int origin = tiling_.sort.columns.quotient(i);
      if (!was_sent({tiling_.slots.quotient(origin), tiling_.slots.remainder(origin), 0}))
        t_.slot_map[i] = -1;
    }
    if (block::index() != 0) return;

    const auto held = [&](int local, int source) {
      return least(start_of(local, source), tiling_.capacity);
    };
    for (const int run : block::by_thread(runs())) {
      const int local = tiling_.ranks.quotient(run);
      const int source = tiling_.ranks.remainder(run);
      t_.layout_range[run] =
          int64_t{held(local, source)} << 32 | (held(local, source + 1) - held(local, source));
    }
    for (const int local : block::by_thread(tiling_.local_experts)) {
      const int routes = start_of(local, link_.ranks()) - start_of(local, 0);
      const int rows = held(local, link_.ranks()) - held(local, 0);
      t_.count[local] = rows;
      if (rows < routes)
        faults::warn(link_, FaultKind::kOverflow, link_.rank(), local, routes, rows);
    }
    for (const int source : block::by_thread(link_.ranks()))
      t_.recv_tokens[source] = tokens_[source];
  }

  // Empties the outputs, so that kernels after a failed call find nothing to do.
  __device__ void report_nothing() const {
    for (const int i : block::by_thread(map_entries())) t_.slot_map[i] = -1;
    for (const int run : block::by_thread(runs())) t_.layout_range[run] = 0;
    for (const int local : block::by_thread(tiling_.local_experts)) t_.count[local] = 0;
    for (const int source : block::by_thread(link_.ranks())) t_.recv_tokens[source] = 0;
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const Outbox& outbox_;
  const Inbox& inbox_;
  const Link link_;
  std::byte** windows_;
  int32_t* tokens_;
  int32_t* starts_;
};

template <bool kQuantises>
TILEMOE_KERNEL(kExchangeThreads)
void ll_dispatch_by_expert(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling,
                           TILEMOE_IN Context context) {
  // L2 prefetch of each wave's first piece, before the PDL wait. More would delay the epoch's load.
  const Stride<int> items = pieces_to_send(tiling);
  if ((tiling.link.steps & kTransfer) != 0 && items.at < items.limit)
    prefetch<kQuantises>(tensors, tiling, items.at);
  Dispatch<kQuantises>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(kOp,
                                    {
                                        {kCopy, kernel_entry<ll_dispatch_by_expert<false>>()},
                                        {kQuantise, kernel_entry<ll_dispatch_by_expert<true>>()},
                                    });

}  // namespace
}  // namespace tilemoe::ops::ll_dispatch_by_expert
