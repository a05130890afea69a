// Who sends how many rows to whom, and so where each row lies.
#pragma once

#include "op_kernel/exchange/link.h"
#include "op_kernel/exchange/slot.h"

namespace tilemoe {

// A block's table of its peers. Every header of a dispatch or combine starts with its sender's row
// of the R × R count matrix.
class PeerCounts {
 public:
  __device__ PeerCounts(const Link& link, Region<Peer> shared)
      : link_(link), peers_(block::shared(shared)) {}

  // Finds the windows, and clears the counts. A block barrier must come before add().
  __device__ void start() const {
    for (const int peer : block::by_thread(link_.ranks()))
      peers_[peer] = {.window = link_.window_of(peer)};
  }

  // A wave adds one source's row of the count matrix to the table. If a handle's `rank_counts` is
  // given, the row must equal the handle's.
  __device__ FaultCause add(int source, const int32_t* counts,
                            const int32_t* rank_counts = nullptr) const {
    const int me = link_.rank();
    const int32_t to_me = counts[me];
    for (const int peer : wave::by_lane(link_.ranks())) {
      const int32_t count = counts[peer];
      if (count < 0 || count > link_.max_tokens())
        return {FaultKind::kCount, peer, count, link_.max_tokens()};
      if (source < me) atomic::add(&peers_[peer].first_sent, count);
      if (source == me) peers_[peer].sent = link_.failed(peer) ? 0 : count;
      if (source < peer) atomic::add(&peers_[peer].first_received, to_me);
      if (source == peer) peers_[peer].received = to_me;
    }
    return rank_counts == nullptr ? FaultCause{} : compare(source, counts, rank_counts);
  }

  __device__ FaultCause compare(int source, const int32_t* counts,
                                const int32_t* rank_counts) const {
    for (const int peer : wave::by_lane(link_.ranks())) {
      const int32_t expected = rank_counts[source * link_.ranks() + peer];
      if (counts[peer] != expected) return {FaultKind::kHandle, peer, counts[peer], expected};
    }
    return {};
  }

  __device__ const Peer& operator[](int peer) const { return peers_[peer]; }

  __device__ int received() const {
    const Peer& last = peers_[link_.ranks() - 1];
    return last.first_received + last.received;
  }

  // The rank that sent a received row.
  __device__ int source_of(int row) const {
    int low = 0;
    for (int high = link_.ranks() - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (peers_[middle].first_received <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Whether the slot is among the rows that this rank sends.
  __device__ bool covers(Slot slot) const {
    return slot.rank >= 0 && slot.rank < link_.ranks() && slot.index >= 0 &&
           slot.index < peers_[slot.rank].sent;
  }

  // A covered slot's row among all that its rank receives.
  __device__ int64_t row_of(Slot slot) const { return peers_[slot.rank].first_sent + slot.index; }

  // A slot that the counts do not cover is treated as unrouted, so that no handle leads out of
  // bounds. Routes to a failed rank are dropped in the same way, but without a report.
  __device__ void report_if_bad(int token, Slot slot) const {
    if (slot.rank == -1 || covers(slot)) return;
    if (slot.rank < 0 || slot.rank >= link_.ranks() || !link_.failed(slot.rank))
      faults::warn(link_, FaultKind::kBadSlot, slot.rank, token, slot.index, 0);
  }

  // Each lane holds one route of a token. Returns the lanes whose route is the first to its rank:
  // the token's row travels once for each of them.
  __device__ wave::Mask carriers(Slot slot) const {
    const bool covered = covers(slot);
    const bool leads = wave::first(wave::match(covered ? slot.rank : -1)) == wave::lane();
    return wave::ballot(covered && leads);
  }

 private:
  const Link link_;
  Peer* peers_;
};

}  // namespace tilemoe
