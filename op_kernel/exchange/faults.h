// Deadlines and faults: the part of the protocol in link.h that a healthy call never runs.
//
// A rank that times out, or finds a disagreement, poisons itself: it tells its host, leaves a fault
// notice in every window, and posts no header again. A rank that is waiting, or has read from it,
// finds the notice and adopts the same fault. A rank that is itself stuck in a wait keeps a
// heartbeat going, and those that wait for it extend their timeout by an eighth. So it times out
// first, and all ranks blame the one that is really late.
#pragma once

#include "op_kernel/platform/loops.h"
#include "tiling/arguments.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe {

// A rank's side of one call.
struct CallState {
  const LinkTiling& tiling;
  const Context& context;
  Epoch epoch;

  template <class T>
  __device__ T* own(Region<T> region) const {
    return region.in(context.window);
  }

  __device__ Collective op() const { return static_cast<Collective>(tiling.signature[kFieldOp]); }
  __device__ Control& control() const { return *own(tiling.window.control); }
  __device__ std::byte* window_of(int peer) const {
    return as_global(own(tiling.window.peers)[peer]);
  }
  __device__ bool failed(int peer) const { return tiling.failed.contains(peer); }
  __device__ const FaultNotice& notice_from(int peer) const {
    return own(tiling.window.notices)[peer];
  }

  // A wave loads the flags once. Returns whether all are at this epoch or past it, after which
  // acquire_polled() must follow.
  __device__ bool poll(const Epoch* flags, int count) const {
    bool raised = true;
    for (const int i : wave::by_lane(count))
      raised &= static_cast<int64_t>(load_poll(flags + i) - epoch) >= 0;
    return wave::all(raised);
  }

  __device__ Fault fault(FaultKind kind, int peer, int64_t index, int64_t value,
                         int64_t limit) const {
    return {kind, op(), tiling.rank, peer, index, value, limit, epoch};
  }
};

namespace faults {

// Polls between two reads of the clock.
inline constexpr int kPolls = 64;
// How often a long wait updates its heartbeat and the host's status.
inline constexpr uint64_t kReportNs = 1'000'000;

// Copies field by field, so that the Fault stays in registers and out of local memory.
__device__ inline Fault copy_of(const Fault& f) {
  return {f.kind, f.op, f.reporter, f.peer, f.index, f.value, f.limit, f.epoch};
}

__device__ inline void post_notice(FaultNotice& notice, const Fault& fault) {
  notice.fault = fault;
  store_release(&notice.posted, 1);
}

// A thread poisons the rank and, if it is the first to, posts the fault to the host and all ranks.
__device__ inline void spread(CallState call, const Fault& fault) {
  if (atomic::exchange(&call.control().poisoned, 1U) != 0) return;
  post_notice(call.context.status->poison, fault);
  for (const int peer : one_by_one(call.tiling.rank_size)) {
    post_notice(call.tiling.window.notices.in(call.window_of(peer))[call.tiling.rank], fault);
  }
}

// A thread reports a fault that ends the group. The arguments are fields of Fault.
__device__ inline void poison(CallState call, FaultKind kind, int peer, int index, int64_t value,
                              int64_t limit) {
  spread(call, call.fault(kind, peer, index, value, limit));
}

// A thread reports bad data, unless the host has yet to raise an earlier report.
__device__ inline void warn(CallState call, FaultKind kind, int peer, int index, int64_t value,
                            int limit) {
  FaultNotice& notice = call.context.status->warning;
  if (atomic::exchange(&call.control().last_warning, call.epoch) == call.epoch) return;
  if (load_acquire(&notice.posted) == 0)
    post_notice(notice, call.fault(kind, peer, index, value, limit));
}

__device__ inline bool is_posted(const FaultNotice& notice) {
  if (load_poll(&notice.posted) == 0) return false;
  acquire_polled(&notice.posted, 1);
  return true;
}

// Returns whether the peer has left a fault notice. If so, this rank is poisoned with that fault.
__device__ inline bool take_over(CallState call, int peer) {
  const FaultNotice& notice = call.notice_from(peer);
  if (!is_posted(notice)) return false;
  spread(call, copy_of(notice.fault));
  return true;
}

// The timeout of one long wait for a peer, kept by one lane.
class Deadline {
 public:
  __device__ Deadline(CallState call, int peer) : call_(call), peer_(peer), since_(clock_ns()) {}

  __device__ bool gives_up() {
    if (load_relaxed(&call_.control().poisoned) != 0) return true;
    // One call of spread() serves every cause, since each wait of a kernel has a copy of this code.
    const Fault fault = find_fault();
    if (fault.kind != FaultKind::kNone) spread(call_, fault);
    return fault.kind != FaultKind::kNone;
  }

  __device__ void end() const {
    if (reported_ != 0) store_relaxed(&call_.context.status->awaited[peer_], 0);
  }

 private:
  __device__ Fault find_fault() {
    const uint64_t waited = clock_ns() - since_;
    const bool reports = waited >= reported_ + kReportNs;
    if (reports) report(waited);
    if (reports && load_relaxed(&call_.context.status->aborted) != 0)
      return call_.fault(FaultKind::kAborted, peer_, 0, 0, 0);
    // Checks the awaited peer's notice each time, and every rank's at each report: another rank may
    // have given up on this peer already.
    const int ranks = call_.tiling.rank_size;
    for (const int i : one_by_one(reports ? ranks : 1)) {
      const FaultNotice& notice = call_.notice_from(peer_ + i - (peer_ + i < ranks ? 0 : ranks));
      if (is_posted(notice)) return copy_of(notice.fault);
    }

    const uint64_t timeout = call_.context.timeout_ns;
    const uint64_t grace = waited - peer_last_beat_ < timeout / 8 ? timeout / 8 : 0;
    return call_.fault(waited < timeout + grace ? FaultKind::kNone : FaultKind::kTimeout, peer_, 0,
                       0, static_cast<int64_t>(timeout / 1'000'000));
  }

  __device__ void report(uint64_t waited) {
    reported_ = waited;
    store_relaxed(&call_.context.status->awaited[peer_], 1);
    store_relaxed(&call_.control().heartbeat, since_ + waited);
    const uint64_t heartbeat =
        load_relaxed(&call_.tiling.window.control.in(call_.window_of(peer_))->heartbeat);
    if (heartbeat != peer_heartbeat_) peer_last_beat_ = waited;
    peer_heartbeat_ = heartbeat;
  }

  const CallState call_;
  const int peer_;
  const uint64_t since_;
  uint64_t reported_ = 0;  // When report() last ran, in ns after `since_`.
  // When the peer's heartbeat last changed, in ns after `since_`.
  uint64_t peer_last_beat_ = 0;
  uint64_t peer_heartbeat_ = 0;
};

// A wait's slow path: a wave polls until `peer` has raised the flags, or the Deadline gives up.
__device__ inline bool keep_waiting(CallState call, int peer, const Epoch* flags, int count) {
  Deadline deadline(call, peer);
  for (uint32_t polls = 0; !call.poll(flags, count); ++polls) {
    if (polls % kPolls == 0 && wave::any(wave::lane() == 0 && deadline.gives_up())) return false;
    relax();
  }
  deadline.end();
  return true;
}

}  // namespace faults
}  // namespace tilemoe
