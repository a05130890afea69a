// The protocol between nodes. It stands on that of one node, in link.h, and adds no flag to it.
//
// A rail is the ranks that have one local rank. A rank swaps frames only along its rail, so a token
// crosses to a node once, and the rank that receives it there is its relay. A frame is a header and
// a body: a table of counts, then an entry for each token that has a route on that node, in order.
// A call is cut into rounds of as many tokens as the window has room for, and a round is one call,
// with one epoch, of the node's Link. These are its launches:
//
//   dispatch  combine
//   lay_out   lay_out        The origin writes the tables, the entries' routes and the headers.
//   pack                     It adds the rows.
//   swap      swap           The Transport moves the frames into the relays' windows.
//   meet      meet           A header of the Link says that a rank's frames have come. With all of
//                            those it can read a frame of each of the R ranks, so all ranks check
//                            the same terms and find the same faults.
//   fetch                    An owner pulls the rows that name it into their final places.
//             return_rows    An owner pushes the rows that the entries name to their relays.
//             sum_on_node    A relay sums each entry's rows into a frame for the way back. In an
//                            invariant combine the rows were pushed straight into that frame.
//             swap
//             sum_at_origin  The origin sums what came from a token's nodes.
//
// Deferring. A low-latency call's sending half ends with its last swap, which then runs on the
// rail's own stream, and touches nothing of the caller's. The receiving half waits for that stream.
// It may come long after, so end_deferred follows the swap there and ends its deadline.
//
// Reuse. Peers touch a rank's frames only between its header and their done flags, which fetch and
// return_rows await. All else that touches them, the Transport too, is in the rank's stream order.
//
// Sizes. A body is sent whole, so that the host needs no count. Only if both ends of a pair are
// `exact` do their hosts read the headers, and send the part that is used.
//
// Faults. Kernels cannot end a swap, so the host's Watchdog keeps its deadline. The kernel before a
// swap tells the host that it has begun, and the one after it that it has ended. The Watchdog sets
// the status's `cut` before it aborts the Transport, after which swaps end at once and deliver
// anything or nothing; so no frame is trusted unless `cut` is still clear. A poisoned rank still
// sends headers, with its fault in them, which their readers adopt. Whatever is read from a frame
// is checked before it is used as an index, since a rank that was only slow may be reading one that
// a poisoned peer has written again. As on one node, it then finds that peer's notice.
//
// Verdicts. Where a Transport's abort can hand a peer stale bytes, the swap is followed by a second
// one of the sender's `cut`, into the header that it sent. By stream order that word is read after
// the bodies have left, so if it is clear, none of them was cut short.
//
// Link and its faults number the ranks from the node's first, so other nodes' ranks may be
// negative.
#pragma once

#include "op_kernel/exchange/link.h"
#include "op_kernel/platform/math.h"
#include "op_kernel/routing/sort.h"
#include "tiling/exchange/internode/crossing.h"

namespace tilemoe::internode {

// A rank's side of one round.
class Round {
 public:
  // The way back comes after the epoch has advanced, but belongs to the same call.
  __device__ Round(const Tiling& tiling, const Context& context, Direction direction = kOutward)
      : tiling_(tiling),
        call_{tiling.link, context,
              tiling.link.window.epochs.in(context.window)[block::index()] - direction} {}

  __device__ const CallState& call() const { return call_; }
  __device__ bool is_first() const { return call_.context.round == 0; }
  __device__ bool is_last() const { return call_.context.round + 1 == tiling_.rounds; }
  __device__ int first_token() const { return call_.context.round * tiling_.round_tokens; }

  // This rank's tokens in the round.
  __device__ int tokens() const {
    return greatest(least(tiling_.tokens - first_token(), tiling_.round_tokens), 0);
  }

  __device__ int node_size() const { return tiling_.link.rank_size; }
  __device__ int first_rank() const { return tiling_.node * node_size(); }
  __device__ int node_of(int rank) const { return rank < 0 ? -1 : rank / node_size(); }
  __device__ int rail_rank(int node) const { return node * node_size() + tiling_.link.rank; }
  __device__ int for_link(int rank) const { return rank - first_rank(); }

  // The window that holds the frames of `source` on this node.
  __device__ std::byte* relay_of(int source) const { return call_.window_of(source % node_size()); }

  // Where the rank with this window writes its frame for a node.
  __device__ std::byte* body_for(Direction direction, int node, std::byte* window) const {
    const Leg& leg = tiling_.legs[direction];
    return window + (node == tiling_.node ? leg.in.offset : leg.out.offset) + node * leg.pitch;
  }

  __device__ std::byte* body_for(Direction direction, int node) const {
    return body_for(direction, node, call_.context.window);
  }

  __device__ const FrameHeader& header_from(Direction direction, int source) const {
    return tiling_.legs[direction].headers_in.in(relay_of(source))[node_of(source)];
  }

  __device__ std::byte* body_from(Direction direction, int source) const {
    const Leg& leg = tiling_.legs[direction];
    return leg.in.in(relay_of(source)) + node_of(source) * leg.pitch;
  }

  __device__ std::byte* entry_of(std::byte* body, int entry) const {
    return body + tiling_.table_bytes + entry * tiling_.entry.bytes;
  }

  // Lane k gets route k of the entry, if it ends on this node.
  __device__ Route route_by_lane(std::byte* entry) const {
    if (wave::lane() >= tiling_.topk) return {};
    const Route& route = tiling_.entry.routes.in(entry)[wave::lane()];
    const bool here = node_of(route.rank) == tiling_.node;
    return {here ? route.rank : int16_t{-1}, route.expert, route.index, route.weight};
  }

  // The grid's waves call `visit(source, entry's number, entry)` for all R frames. They interleave
  // the sources, starting with this rank, so that the ranks do not all read one window at once.
  template <class Visit>
  __device__ void for_each_entry(Visit visit) const {
    const int32_t* entries = call_.own(tiling_.window.entries);
    uint32_t longest = 0;
    for (const int source : wave::by_lane(tiling_.rank_size))
      longest = greatest<uint32_t>(longest, entries[source]);
    for (const int turn : grid::by_wave(static_cast<int>(wave::max(longest)) * tiling_.rank_size)) {
      const int source = (turn + tiling_.rank) % tiling_.rank_size;
      const int entry = turn / tiling_.rank_size;
      if (entry < entries[source])
        visit(source, entry, entry_of(body_from(kOutward, source), entry));
    }
  }

  // The block calls `emit(i, the sum of the values before i)`, and returns the sum of all.
  template <class Value, class Emit>
  __device__ static int32_t prefix_sums(int count, Value value, Emit emit) {
    return sorting::prefix_sums({.wave_sums = {0}}, count, value, emit);
  }

  // A wave writes the header for a node.
  __device__ void write_header(Direction direction, int node, const Identity& identity, int entries,
                               int64_t used) const {
    const Leg& leg = tiling_.legs[direction];
    FrameHeader& header = call_.own(node == tiling_.node ? leg.headers_in : leg.headers_out)[node];
    const int32_t field =
        identity.complete(tiling_.link.signature[least(wave::lane(), kFieldCount - 1)]);
    if (wave::lane() < kFieldCount) header.terms[wave::lane()] = field;
    if (wave::lane() != 0) return;
    header.terms[kTermFrameTokens] = tiling_.frame_tokens;
    header.terms[kTermInvariant] = tiling_.invariant ? 1 : 0;
    header.cut = 0;
    header.stamp = stamp(direction);
    header.used = used;
    header.entries = entries;
    header.tokens = tiling_.tokens;
    header.exact = tiling_.exact && !call_.context.captured ? 1 : 0;
    header.weighted = tiling_.has_weights ? 1 : 0;
    header.missing = direction == kBack ? call_.own(tiling_.window.missing)[node] : 0;
    const FaultNotice& notice = call_.notice_from(tiling_.link.rank);
    header.fault.kind = FaultKind::kNone;
    if (load_acquire(&notice.posted) != 0) header.fault = renumbered(notice.fault, first_rank());
  }

  // The kernel before a swap starts the host's deadline.
  __device__ void begin_swap(Direction direction) const {
    if (grid::thread() != 0) return;
    GroupStatus& status = *call_.context.status;
    store_relaxed(&status.swap_begun, stamp(direction));
    if (direction == kBack) return;
    store_relaxed(&status.op, static_cast<int32_t>(call_.op()));
    store_relaxed(&status.epoch, call_.epoch);
  }

  // A block of the kernel after a swap ends that deadline. Returns whether the frames can be
  // trusted. If not, the rank is poisoned.
  __device__ bool end_swap(Direction direction) const {
    bool whole = true;
    if (block::thread() == 0) {
      GroupStatus& status = *call_.context.status;
      if (block::index() == 0) store_relaxed(&status.swap_ended, stamp(direction));
      const auto cut = static_cast<Cut>(load_acquire(&status.cut));
      whole = cut == Cut::kNone;
      if (!whole) explain(direction, cut);
    }
    return block::all(whole);
  }

  // A thread poisons the rank if the header of `source` has a fault or a bad verdict, or is an
  // earlier swap's, as after a Transport that did not keep to the stream's order. Returns whether
  // it did.
  __device__ bool distrusts(Direction direction, int source) const {
    const FrameHeader& header = header_from(direction, source);
    if (header.fault.kind != FaultKind::kNone) {
      faults::spread(call_, renumbered(header.fault, -first_rank()));
      return true;
    }
    if (header.stamp == stamp(direction) && header.cut == 0) return false;
    faults::poison(call_, FaultKind::kTimeout, for_link(source), static_cast<int>(Cut::kLost),
                   node_of(source), 0);
    return true;
  }

  // A thread poisons the rank if the header of `source` has other terms than its own, the identity
  // aside. Returns whether it had.
  __device__ bool disputes(Direction direction, int source) const {
    const auto& mine = header_from(direction, tiling_.rank).terms;
    const auto& theirs = header_from(direction, source).terms;
    for (const int term : one_by_one(kTermCount)) {
      if (is_identity(term) || !conflict(term, mine[term], theirs[term])) continue;
      // A layer chooses its op by the token bound. If the bounds differ too, they are the cause.
      const bool bounds_differ = theirs[kFieldBound] != mine[kFieldBound] &&
                                 theirs[kFieldBound] != 0 && mine[kFieldBound] != 0;
      const int blamed = bounds_differ ? kFieldBound : term;
      faults::poison(call_, FaultKind::kSignature, for_link(source), blamed, theirs[blamed],
                     mine[blamed]);
      return true;
    }
    return false;
  }

 private:
  // Never 0 in a first call, which a fresh window may hold.
  __device__ uint64_t stamp(Direction direction) const { return 2 * (call_.epoch + 1) + direction; }

  __device__ static Fault renumbered(const Fault& f, int by) {
    return {f.kind, f.op, f.reporter + by, f.peer + by, f.index, f.value, f.limit, f.epoch};
  }

  // A thread poisons the rank after a cut. A header that did come may know the cause: bodies of
  // unequal sizes hang a Transport. Otherwise the node that was awaited is blamed.
  __device__ void explain(Direction direction, Cut cut) const {
    int blamed = load_relaxed(&call_.context.status->awaited_node);
    for (const int node : one_by_one(tiling_.nodes)) {
      if (header_from(direction, rail_rank(node)).stamp != stamp(direction)) {
        if (blamed < 0) blamed = node;
      } else if (distrusts(direction, rail_rank(node)) || disputes(direction, rail_rank(node))) {
        return;
      }
    }
    if (blamed < 0) blamed = (tiling_.node + 1) % tiling_.nodes;
    const auto timeout_ms = static_cast<int64_t>(call_.context.status->swap_timeout_ms);
    faults::poison(call_, cut == Cut::kAborted ? FaultKind::kAborted : FaultKind::kTimeout,
                   for_link(rail_rank(blamed)), static_cast<int>(cut), blamed, timeout_ms);
  }

  const Tiling& tiling_;
  const CallState call_;
};

}  // namespace tilemoe::internode
