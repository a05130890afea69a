// The protocol under every collective. A window is a rank's symmetric buffer, which its peers map.
//
// A call has an epoch, one more than the last call's. It lives in device memory, so a replayed
// graph keeps counting. A flag is raised by storing the epoch in it, and is never cleared. Every
// flag has one writer and lies in its reader's window, so polls stay local and links need no remote
// atomics.
//
// Headers. Each rank posts a header to every rank, itself included: the signature of the call and a
// payload, then a release of the header's flag. Whoever acquires that flag learns that the sender
// has started this call. By stream order, all that the sender did before is then complete: its
// window's buffers may be overwritten, and what it left in them may be read.
//
// Done flags. Each block that moves rows ends with block::publish() and a release of a flag of its
// own on every rank. Whoever has acquired them all knows that every write to its window has landed,
// and that every read of it is over. Short of a fault, no rank leaves the call before that. A block
// that only pulls has nothing to land, and releases only its reads.
//
// Reuse. A rank can post for call e + 1 while a slow peer still reads its header of call e, so
// mailboxes alternate by parity. It cannot post for e + 2: ending e + 1 takes the peer's header of
// e + 1, which follows all of the peer's e. The normal mode writes to a peer's buffers only after
// it has read that peer's header, so those buffers need no second copy.
//
// Running ahead. The low-latency mode does not wait for headers before it moves rows, so a rank may
// be writing call e + 1 while a peer still reads e. Its inboxes, outboxes and landing buffers are
// therefore double-buffered as mailboxes are; ll_dispatch.hip explains the fixed slots, which
// cannot be. A done flag may reach e + 1 before its reader has seen e, so a poll accepts any epoch
// from e on.
//
// Signatures. Ranks that differ in shapes would read out of bounds, so shapes are compared before
// any row is read. Ranks that differ in identity (identity.h) only get wrong results, so an idle
// wave compares that during the wait for the done flags. By then its block has acquired every
// header, and no mailbox can have been reused.
//
// Early starts (programmatic dependent launch, PDL). A collective's blocks may start early and wait
// on the device for the previous kernel. They let the next kernel launch only after their last wait
// for a peer, since it could take the cores that another rank on this device needs.
// Collectives stay in CUDA's default memory synchronisation domain: an early kernel may read their
// results after grid::acquire_earlier(), whose device scope orders nothing between domains.
//
// Every wait has a deadline; see faults.h. tests/model/exchange.pml checks all this with Spin.
#pragma once

#include "op_kernel/exchange/faults.h"
#include "op_kernel/exchange/identity.h"

namespace tilemoe {

// Why a header or a handle cannot be accepted, if it cannot. The fields are those of Fault.
struct FaultCause {
  FaultKind kind = FaultKind::kNone;
  int32_t index = 0;
  int32_t value = 0;
  int32_t limit = 0;
};

class Link : public CallState {
 public:
  __device__ Link(const LinkTiling& tiling, const Context& context)
      : CallState{tiling, context, begin(tiling, context)},
        poisoned_(load_relaxed(&control().poisoned) != 0) {
    if (!runs(kAnnounce)) return;
    mark(kStarted);
    if (grid::thread() == 0) atomic::add(&control().announced, 1);
  }

  __device__ int rank() const { return tiling.rank; }
  __device__ int ranks() const { return tiling.rank_size; }
  __device__ int max_tokens() const { return tiling.max_tokens; }
  __device__ bool runs(Step step) const { return (tiling.steps & step) != 0; }

  // Whether the rank was poisoned when this thread started. A poisoned rank must write nothing to
  // its peers.
  __device__ bool poisoned() const { return poisoned_; }

  // Whether the group's last call was of this op, as the header that this rank sent itself shows.
  __device__ bool follows(Collective op) const {
    return mailbox(context.window, rank(), epoch - 1)->signature[kFieldOp] ==
           static_cast<int32_t>(op);
  }

  // A block posts a header to each of `peers`. A wave writes each payload, in `write(peer, void*)`.
  // The release of a header's flag also covers all that the block has written before.
  template <class Write>
  __device__ void post(Range peers, const Identity& identity, Write write) const {
    const int count = peers.end - peers.begin;
    for (const int i : block::by_wave(count)) {
      // A poisoned rank writes to its own window. Skipping the write would put the payload's loads
      // behind a branch.
      std::byte* window = window_of(peers.begin + i);
      Header* header =
          poisoned_ ? mailbox(context.window, peers.begin + i) : mailbox(window, rank());
      write(peers.begin + i, static_cast<void*>(header + 1));
      const int32_t field = identity.complete(tiling.signature[own_field()]);
      if (wave::lane() < kFieldCount) header->signature[wave::lane()] = field;
    }
    const bool healthy = block::all(!poisoned_);  // Threads may differ on `poisoned_`.
    block::publish();

    // The releases of one wave share a fence. The last wave does them, so that the first can go on
    // to its own work.
    for (const int i :
         Stride<int>{block::threads() - 1 - block::thread(), count, block::threads()}) {
      if (!healthy) break;
      store_release(&mailbox(window_of(peers.begin + i), rank())->flag, epoch);
      if (peers.begin + i != rank()) continue;
      // The host's status is written after the release, which would otherwise wait for these stores
      // to reach host memory.
      store_relaxed(&context.status->op, tiling.signature[kFieldOp]);
      store_relaxed(&context.status->epoch, epoch);
    }
    const bool last = block::thread() == block::threads() - 1;
    if (last) identity.name_call(epoch);
    stamp(last, kPosted, 0);
  }

  // A wave acquires the peer's header, and returns whether it came and is acceptable. The lanes
  // read the payload in `read(const void*)`, which returns a FaultCause. To overlap the loads,
  // `read` runs before the signatures are compared, so it must be safe on any bytes.
  template <class Read>
  __device__ bool receive(int peer, Read read) const {
    const Header* header = mailbox(context.window, peer);
    if (!await(peer, &header->flag, 1)) return false;
    mark_wait(kGotHeader, peer);

    const int field = own_field();
    const int32_t mine = tiling.signature[field];
    const int32_t theirs = header->signature[field];
    FaultCause cause = read(static_cast<const void*>(header + 1));
    const bool differs = conflict(field, mine, theirs) && field < kFieldBound;
    if (wave::any(differs) && !failed(peer)) {
      // A layer chooses its op by the token bound. If the bounds differ too, they are the cause.
      const bool bound_differs = field == kFieldBound && theirs != mine && theirs != 0 && mine != 0;
      const bool blamed = wave::any(bound_differs) ? bound_differs : differs;
      cause = {blamed ? FaultKind::kSignature : FaultKind::kNone, field, theirs, mine};
    }
    return accepts(peer, cause);
  }

  // A block waits for every rank's header, and reads each in `read(peer, const void*)`.
  template <class Read>
  __device__ bool receive_all(Read read) const {
    bool ok = true;
    for (const int peer : block::by_wave(ranks()))
      ok = ok && receive(peer, [&](const void* payload) { return read(peer, payload); });
    return block::all(ok);
  }

  // A block posts a header without a payload to every rank.
  __device__ void post_headers(const Identity& identity) const {
    post({0, ranks()}, identity, [](int /*peer*/, void* /*payload*/) {});
  }

  // A block waits for every rank's header, and ignores the payloads.
  __device__ bool receive_headers() const {
    return receive_all([](int /*peer*/, const void* /*payload*/) { return FaultCause{}; });
  }

  // Returns whether no lane of the wave has found a fault. Otherwise the lowest such lane poisons
  // the group.
  __device__ bool accepts(int peer, const FaultCause& cause) const {
    return accepts(peer, cause, rank());
  }

  __device__ bool accepts(int peer, const FaultCause& cause, int reporter) const {
    const wave::Mask faulty = wave::ballot(cause.kind != FaultKind::kNone);
    if (faulty != 0 && wave::lane() == wave::first(faulty)) {
      faults::spread(
          *this, {cause.kind, op(), reporter, peer, cause.index, cause.value, cause.limit, epoch});
    }
    return faulty == 0;
  }

  // The payload of a header that this block has received.
  __device__ const void* payload(int peer) const { return mailbox(context.window, peer) + 1; }

  // A block raises its done flag on every rank. `kWrote` says whether it wrote something that a
  // peer will read. If not, and all ranks are streams of one device, the release fence is skipped.
  template <bool kWrote = true>
  __device__ void signal_done() const {
    block::publish();
    mark(kMoved);
    const int flag = rank() * tiling.window.max_blocks + block::index();
    for (const int peer : block::by_thread(ranks())) {
      Epoch* done = tiling.window.done_flags.in(window_of(peer)) + flag;
      // A peer that timed out on this rank may have reused what the block has been reading. So the
      // load of its fault notice must be ordered before the done flag: by the flag's release, or
      // else by being an acquire.
      const uint32_t* notice = &notice_from(peer).posted;
      const uint32_t gave_up = kWrote ? load_relaxed(notice) : load_acquire(notice);
      if (kWrote || !tiling.one_device) {
        store_release(done, epoch);
      } else {
        store_after_reads(done, epoch);
      }
      if (gave_up != 0) faults::take_over(*this, peer);
    }
    mark(kSignalled);
  }

  // A block acquires the done flags of every block of every rank. It must have received every
  // header. Returns whether all flags came, and the call's identity was the same on all ranks.
  __device__ bool await_done() const {
    // In a group of few ranks, these two waves have no flags to poll.
    bool ok = wave::index() != wave::count() - 1 || identities_agree();
    if (block::index() == 0 && wave::index() == wave::count() / 2) ok = ok && runs_alone();
    for (const int peer : block::by_wave(ranks())) {
      ok = ok && await(peer, own(tiling.window.done_flags) + peer * tiling.window.max_blocks,
                       block::count());
      if (ok) mark_wait(kGotDone, peer);
    }
    return block::all(ok);
  }

  // Arrives at a grid barrier among this rank's own blocks. A call uses each barrier once at most.
  __device__ void barrier_arrive(GridBarrier barrier) const {
    block::publish();
    if (block::thread() == 0)
      store_release_on_device(barrier_flags(barrier) + block::index(), epoch);
  }

  // Waits until the blocks from `first` on have arrived. Returns false if it gave up.
  __device__ bool barrier_wait(GridBarrier barrier, int first = 0) const {
    return block::all(wave::index() != 0 ||
                      await(rank(), barrier_flags(barrier) + first, block::count() - first));
  }

  // Advances the epoch; a block barrier must come first. Each block reads only its own copy of the
  // epoch, so it can write that without waiting for the others. It also writes its share of the
  // copies that this launch has no block for.
  __device__ void advance() const {
    for (const int copy : Stride<int>{block::index() + block::thread() * block::count(),
                                      kMaxExchangeBlocks, grid::threads()}) {
      own(tiling.window.epochs)[copy] = epoch + 1;
    }
    mark(kEnded);
  }

  // Ends the call in a block that waits for no peer any more: lets the next kernel launch (PDL),
  // and advances the epoch.
  __device__ void close() const {
    grid::admit_next();
    advance();
  }

  // Leaves a timestamp for the block, if tracing is on.
  __device__ void mark(Milestone milestone) const { stamp(block::thread() == 0, milestone, 0); }

 private:
  // Does the PDL wait, and returns the call's epoch. An L2 prefetch of the flags comes first, as
  // the experts' weights will have evicted them.
  __device__ static Epoch begin(const LinkTiling& tiling, const Context& context) {
    const WindowLayout& window = tiling.window;
    if (block::index() == 0) {
      if (wave::index() == 0)
        wave::prefetch(context.window, static_cast<int>(window.mailboxes.offset));
      for (const int box : block::by_wave(2 * tiling.rank_size))
        wave::prefetch(window.mailboxes.in(context.window) + box * window.mailbox_bytes,
                       2 * sizeof(Header));
    }
    grid::await_previous();
    return window.epochs.in(context.window)[block::index()];
  }

  // Each lane handles one field of a signature.
  __device__ static int own_field() { return least(wave::lane(), kFieldCount - 1); }

  // A wave checks that no other call of this rank has started beside this one, on a stream that is
  // not ordered after it.
  __device__ bool runs_alone() const {
    const bool alone = load_relaxed(&control().announced) == static_cast<int32_t>(epoch + 1);
    return accepts(rank(), {alone ? FaultKind::kNone : FaultKind::kOverlap});
  }

  __device__ const int32_t* identity_of(int peer) const {
    return &mailbox(context.window, peer)->signature[kFieldBound];
  }

  // A wave compares all ranks' identities. The usual case, that they are equal, takes no longer
  // than one poll of the done flags.
  __device__ bool identities_agree() const {
    int32_t differences = 0;
    for (const int peer : wave::by_lane(ranks())) {
      TILEMOE_UNROLL
      for (int i = 0; i < kIdentityFields; ++i)
        differences |= identity_of(peer)[i] ^ identity_of(rank())[i];
    }
    return wave::all(differences == 0) || stated_identities_agree();
  }

  __device__ bool stated_identities_agree() const {
    Agreement agreements[kIdentityFields];
    for (const int first : Stride<int>{0, ranks(), wave::kSize}) {
      const int peer = least(first + wave::lane(), ranks() - 1);
      FaultCause cause;
      int32_t stated_by = 0;
      TILEMOE_UNROLL
      for (int i = kIdentityFields - 1; i >= 0; --i) {
        const int32_t theirs = identity_of(peer)[i];
        if (!agreements[i].dissents(first, theirs)) continue;
        cause = {FaultKind::kSignature, kFieldBound + i, theirs, agreements[i].value};
        stated_by = agreements[i].rank;
      }
      if (!accepts(peer, cause, stated_by)) return false;
    }
    return true;
  }

  __device__ void mark_wait(Milestone milestone, int peer) const {
    stamp(wave::lane() == 0, milestone, peer);
  }

  __device__ void stamp(bool this_thread, Milestone milestone, int peer) const {
    const TraceRing& ring = context.trace;
    if (ring.marks == nullptr || !this_thread) return;
    ring.marks[ring.index(epoch, block::index(), milestone, peer)] = {
        clock_ns(), static_cast<uint32_t>(epoch), tiling.signature[kFieldOp]};
  }

  __device__ Epoch* barrier_flags(GridBarrier barrier) const {
    return own(tiling.window.barriers) + barrier * tiling.window.max_blocks;
  }

  __device__ Header* mailbox(std::byte* window, int sender) const {
    return mailbox(window, sender, epoch);
  }

  __device__ Header* mailbox(std::byte* window, int sender, Epoch call) const {
    const int64_t box = static_cast<int64_t>(call % 2) * ranks() + sender;
    return reinterpret_cast<Header*>(tiling.window.mailboxes.in(window) +
                                     box * tiling.window.mailbox_bytes);
  }

  // A wave waits until `peer` has raised `count` flags. Returns false if it gave up.
  __device__ bool await(int peer, const Epoch* flags, int count) const {
    if (wave::any(poisoned_)) return false;
    for (int polls = 0; !poll(flags, count); keep_rolled(++polls)) {
      if (polls == faults::kPolls) {
        if (!faults::keep_waiting(*this, peer, flags, count)) return false;
        break;
      }
      relax();
    }
    acquire_polled(flags, count);
    wave::sync();
    return true;
  }

  const bool poisoned_;
};

}  // namespace tilemoe
