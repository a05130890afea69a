// The low-latency combine. Owners and origins are as in combine.hip.
//
// Push: each owner writes its rows to their origins' landing buffers without waiting for a header,
// which costs one one-way trip. After all done flags the origin sums locally.
// Pull: as in combine, a header says that the sender's rows are in its buffer, each origin reads
// and sums them in one pass, and its done flags free the buffers. That halves the memory traffic.
//
// Reads across the link. A push makes none. In a pull a wave has kSumRows rows of a piece in flight
// together, so each piece of a top-8 token costs one round trip.
//
// A header's payload is the runs of rows that its sender holds for its reader.
#include "tiling/exchange/ll_combine.h"

#include "op_kernel/exchange/link.h"
#include "op_kernel/exchange/slot.h"
#include "op_kernel/exchange/sum.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/math.h"
#include "op_kernel/rows.h"

namespace tilemoe::ops::ll_combine {
namespace {

// L2 prefetch of what the headers need, before the PDL wait: the experts' weights have evicted it.
__device__ void prefetch_handle(const Tensors& t, const Tiling& tiling) {
  if (block::index() != 0 || wave::index() != wave::count() - 1) return;
  const int ranks = tiling.ranks.value;
  prefetch_bytes(t.recv_counts, ranks * int{sizeof(int32_t)});
  if (t.dispatch_id != nullptr) prefetch_bytes(t.dispatch_id, sizeof(int32_t));
  if (tiling.form == Form::kByExpert)
    prefetch_bytes(t.layout_range, tiling.runs.value * ranks * int{sizeof(int64_t)});
}

// The way is a constant, since the other's code would crowd the instruction cache: a round trip of
// 16 tokens feels that.
template <class T, bool kPush>
class Combine {
 public:
  __device__ Combine(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors),
        tiling_(tiling),
        window_(tiling.window),
        link_(tiling.link, context),
        x_{static_cast<const std::byte*>(tensors.x), tiling.sum_pieces.row_bytes},
        origins_(block::shared(tiling.shared_origins)),
        runs_(block::shared(tiling.shared_runs)) {}

  __device__ void process() const {
    const bool staging = !kPush && x_.data != link_.own(window_.combine_x);
    const Step returning = kPush ? kTransfer : kAnnounce;
    const Step summing = kPush ? kFinish : kTransfer;
    const bool announces = link_.runs(kAnnounce) && block::index() == 0;
    const Identity identity(tiling_.link, nullptr, announces ? t_.dispatch_id : nullptr, nullptr);

    bool sound = true;
    for (const int peer : block::by_thread(link_.ranks())) {
      origins_[peer] = {link_.window_of(peer), link_.failed(peer) ? 0 : t_.recv_counts[peer]};
      sound &= accepts(peer, origins_[peer].entries, tiling_.slots + 1);
    }
    // Read any earlier, poisoned() would make the loads above wait for the epoch's.
    bool ok = block::all(sound && !link_.poisoned());
    if (announces && ok && !staging) announce(identity);
    const Route first_route = route_for(grid::wave());  // Loads while the headers are in flight.
    if (link_.runs(kAnnounce) && ok && !kPush && !staging) prefetch();

    if (link_.runs(returning) && ok && (kPush || staging)) ok = block::all(return_rows());
    if (link_.runs(returning) && ok && staging) {
      link_.barrier_arrive(kFirstBarrier);
      link_.mark(kStaged);
      if (announces && link_.barrier_wait(kFirstBarrier)) announce(identity);
    }
    if (link_.runs(kTransfer) && ok && kPush) link_.signal_done();

    if (link_.runs(summing) || link_.runs(kFinish)) ok = ok && read_headers();
    if (link_.runs(kFinish) && kPush) ok = ok && link_.await_done();
    if (link_.runs(summing) && ok) sum(first_route);
    if (link_.runs(kTransfer) && ok && !kPush) link_.signal_done<false>();
    if (link_.runs(kFinish) && !kPush && block::index() == 0) ok = ok && link_.await_done();
    if (link_.runs(kFinish) && ok) link_.close();
  }

 private:
  __device__ bool by_expert() const { return tiling_.form == Form::kByExpert; }
  __device__ int runs() const { return tiling_.runs.value; }

  // Poisons the group unless a handle's `value` is in [0, limit). Just skipping the row would let
  // its origin sum what an earlier call left in the buffer.
  __device__ bool accepts(int origin, int value, int limit) const {
    if (value >= 0 && value < limit) return true;
    faults::poison(link_, FaultKind::kBadRow, origin, 0, value, limit);
    return false;
  }

  __device__ Run run_for(int origin, int local) const {
    if (!by_expert()) return {origin * tiling_.slots, origins_[origin].entries};
    const auto range = static_cast<uint64_t>(t_.layout_range[local * link_.ranks() + origin]);
    const uint64_t first = (range >> 32) + static_cast<uint64_t>(local) * tiling_.group_rows;
    const uint64_t count = range & 0xffffffff;
    if (first + count > static_cast<uint64_t>(tiling_.rows)) return {};
    return {static_cast<int32_t>(first), static_cast<int32_t>(count)};
  }

  __device__ void announce(const Identity& identity) const {
    link_.post({0, link_.ranks()}, identity, [&](int peer, void* payload) {
      for (const int i : wave::by_lane(runs())) static_cast<Run*>(payload)[i] = run_for(peer, i);
    });
  }

  // While the headers are in flight, the owner prefetches into L2 the rows that each origin will
  // pull first.
  __device__ void prefetch() const {
    if (wave::index() >= wave::count() / 4 || x_.alignment() % sizeof(Word) != 0) return;
    const int turn = tiling_.ranks.quotient(grid::wave());
    const Run run = run_for(tiling_.ranks.remainder(grid::wave()), tiling_.runs.remainder(turn));
    if (const int row = tiling_.runs.quotient(turn); row < run.count)
      wave::prefetch(x_[run.first + row], static_cast<int>(x_.pitch));
  }

  __device__ bool read_headers() const {
    return link_.receive_all([&](int owner, const void* payload) {
      for (const int i : wave::by_lane(runs()))
        runs_[owner * runs() + i] = static_cast<const Run*>(payload)[i];
      return FaultCause{};
    });
  }

  __device__ Rows<std::byte> landing_of(int origin) const {
    return {window_.landings.in(as_global(origins_[origin].window), link_.epoch), x_.pitch};
  }

  __device__ Rows<std::byte> buffer_of(int owner) const {
    return {window_.combine_x.in(as_global(origins_[owner].window)), x_.pitch};
  }

  // The grid pushes or stages the owner's rows. Pieces interleave the origins, starting with this
  // rank. Returns whether the handle was valid.
  __device__ bool return_rows() const {
    const Pieces& pieces = tiling_.return_pieces;
    uint32_t longest = 0;
    for (const int origin : wave::by_lane(link_.ranks()))
      longest = greatest<uint32_t>(longest, origins_[origin].entries);
    const int turns = static_cast<int>(wave::max(longest)) * link_.ranks();
    bool sound = true;
    for (const int item : grid::by_wave(turns * pieces.per_row)) {
      const int turn = item / pieces.per_row;
      const int origin = tiling_.ranks.remainder(turn + link_.rank());
      const int entry = tiling_.ranks.quotient(turn);
      if (entry < origins_[origin].entries)
        sound &= return_piece(origin, entry, item % pieces.per_row);
    }
    return sound;
  }

  __device__ bool return_piece(int origin, int entry, int piece) const {
    const int offset = tiling_.return_pieces.offset(piece);
    const int bytes = tiling_.return_pieces.bytes(piece);
    const int slot = origin * tiling_.slots + entry;
    const int route = slot * tiling_.topk + wave::lane();

    // Lane k holds the row of x for route k, if there is one.
    int row = wave::lane() == 0 ? slot : -1;
    if (tiling_.form != Form::kSlots) row = wave::lane() < tiling_.topk ? t_.slot_map[route] : -1;
    const bool held = row != -1;
    if (wave::any(held && !accepts(origin, row, tiling_.rows))) return false;

    // A pushed row lands at [owner, entry], or by expert at [token, k]. A staged row goes to its
    // slot, or by expert to the row that it has in x.
    const Rows<std::byte> to = kPush ? landing_of(origin) : buffer_of(link_.rank());
    const int by_slot = kPush ? link_.rank() * tiling_.slots + entry : slot;
    if (tiling_.form == Form::kConverted) {
      const bool weighted = held && t_.recv_topk_weights != nullptr;
      const Addend addend{x_[held ? row : 0] + offset, weighted ? t_.recv_topk_weights[route] : 1};
      sum_piece<T, kOwnerRows>(wave::ballot(held), addend, to[by_slot] + offset, bytes,
                               x_.alignment());
      return true;
    }
    for (wave::Mask left = wave::ballot(held); left != 0; left &= left - 1) {
      const int k = wave::first(left);
      const int from = wave::broadcast(row, k);
      const int by_route = kPush ? entry * tiling_.topk + k : from;
      with_widest_unit(x_.alignment(), [&](auto unit) {
        copy_piece<decltype(unit), kReturnDepth>(x_[from] + offset, bytes, [&](auto store) {
          store(to[by_expert() ? by_route : by_slot] + offset);
        });
      });
    }
    return true;
  }

  // A lane's route of a token. By expert, `slot.rank` is the expert.
  struct Route {
    Slot slot;
    float weight = 1;
  };

  __device__ int items() const { return tiling_.tokens * tiling_.sum_pieces.per_row; }

  __device__ Route route_for(int item) const {
    if (item >= items() || wave::lane() >= tiling_.topk) return {};
    const int token = item / tiling_.sum_pieces.per_row;
    return {Slot::by_lane(t_.token_slots, token, tiling_.topk),
            tiling_.weighted ? t_.topk_weights(token, wave::lane()) : 1};
  }

  // Where the origin finds the row of this lane's route, or null.
  __device__ const std::byte* row_of(int token, Slot slot) const {
    if (slot.rank < 0 || slot.rank >= link_.ranks() * runs()) return nullptr;
    const Run run = runs_[slot.rank];
    const int owner = tiling_.runs.quotient(slot.rank);
    if (slot.index < 0 || slot.index >= run.count) return nullptr;
    if (!kPush) return buffer_of(owner)[run.first + slot.index];
    return landing_of(link_.rank())[by_expert() ? token * tiling_.topk + wave::lane()
                                                : owner * tiling_.slots + slot.index];
  }

  __device__ void report_missing(int token, Slot slot) const {
    const bool named = slot.rank >= 0 && slot.rank < link_.ranks() * runs();
    const int owner = named ? tiling_.runs.quotient(slot.rank) : slot.rank;
    if (!named || !link_.failed(owner))
      faults::warn(link_, FaultKind::kBadSlot, owner, token, slot.index, 0);
  }

  // The choice of unit is made outside the loop, which has no registers to spare for both.
  __device__ void sum(Route first) const {
    if ((rows_of(t_.y, sizeof(T)).alignment() | x_.pitch) % sizeof(Word) == 0) {
      sum_in<Word>(first);
    } else {
      sum_in<T>(first);
    }
  }

  template <class Unit>
  __device__ void sum_in(Route next) const {
    const Pieces& pieces = tiling_.sum_pieces;
    const Rows<std::byte> y = rows_of(t_.y, sizeof(T));
    for (const int item : grid::by_wave(items())) {
      const auto [slot, own_weight] = next;
      next = route_for(item + grid::waves());
      const int token = item / pieces.per_row;
      const int piece = item % pieces.per_row;
      const int offset = pieces.offset(piece);
      const std::byte* row = row_of(token, slot);
      if (row == nullptr && slot.rank != -1 && piece == 0) report_missing(token, slot);

      // By rank, the first of a token's routes to an owner stands for them all.
      bool carries = row != nullptr;
      float weight = own_weight;
      if (!by_expert()) {
        carries &= wave::first(wave::match(carries ? slot.rank : -1)) == wave::lane();
        if (tiling_.weighted) weight = weight_of_rank(own_weight, slot.rank, tiling_.topk);
      }
      sum_units<T, kSumRows, Unit>(wave::ballot(carries),
                                   {carries ? row + offset : nullptr, weight}, y[token] + offset,
                                   pieces.bytes(piece));
    }
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const LowLatencyWindow& window_;
  const Link link_;
  const Rows<const std::byte> x_;
  Origin* origins_;
  Run* runs_;
};

template <class T, bool kPush>
TILEMOE_KERNEL(kExchangeThreads)
void ll_combine(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  prefetch_handle(tensors, tiling);
  Combine<T, kPush>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(kOp,
                                    {
                                        {kPushFloat16, kernel_entry<ll_combine<Half, true>>()},
                                        {kPushBFloat16, kernel_entry<ll_combine<BFloat16, true>>()},
                                        {kPushFloat32, kernel_entry<ll_combine<float, true>>()},
                                        {kPullFloat16, kernel_entry<ll_combine<Half, false>>()},
                                        {kPullBFloat16,
                                         kernel_entry<ll_combine<BFloat16, false>>()},
                                        {kPullFloat32, kernel_entry<ll_combine<float, false>>()},
                                    });

}  // namespace
}  // namespace tilemoe::ops::ll_combine
