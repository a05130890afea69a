// One wave serves one peer: it posts that peer's slice as a header and copies out the peer's own.
// A payload is R row counts followed by the slice.
#include "tiling/exchange/notify_dispatch.h"

#include "op_kernel/exchange/link.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::notify_dispatch {
namespace {

// A count that saturates at kTooMany. A negative count becomes kTooMany.
struct Routes {
  uint32_t value = 0;

  __device__ static Routes of(int32_t count) {
    return {least(static_cast<uint32_t>(count), uint32_t{kTooMany})};
  }
  __device__ void operator+=(Routes more) { value = least(value + more.value, uint32_t{kTooMany}); }
};

template <class Count>
class NotifyDispatch {
 public:
  __device__ NotifyDispatch(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors), tiling_(tiling), link_(tiling.link, context), slice_(tiling.slice) {}

  __device__ void process() const {
    const Range peers = tiling_.peers.of(block::index());
    if (link_.runs(kAnnounce))
      link_.post(peers, {}, [&](int peer, void* payload) { write(peer, payload); });
    // This op has no done flags, so the epoch can advance while the headers are in flight.
    if (link_.runs(kFinish)) {
      block::sync();
      link_.advance();
    }
    if (link_.runs(kTransfer)) {
      for (const int i : block::by_wave(peers.end - peers.begin)) receive(peers.begin + i);
    }
    link_.mark(kEnded);
  }

 private:
  __device__ bool sends(Sends what) const {
    return (tiling_.link.signature[kFieldVariant] & what) != 0;
  }

  __device__ int local_experts() const { return slice_ / kTriple; }
  __device__ int rank_counts() const { return sends(kSendsRankCounts) ? link_.ranks() : 0; }

  __device__ void write(int peer, void* payload) const {
    Count* kept = static_cast<Count*>(t_.send_data) + peer * slice_;
    auto* counts = static_cast<int32_t*>(payload);
    auto* sent = reinterpret_cast<Count*>(counts + link_.ranks());
    // The first row counts load early, to overlap with the loads of the experts' counts.
    const int32_t first_rows = wave::lane() < rank_counts() ? t_.tokens_per_rank[wave::lane()] : 0;
    if (sends(kSendsTriples)) {
      write_triples(peer, routes_before(peer), kept, sent);
    } else {
      load_ahead<4>(
          wave::by_lane(slice_), [&](int i) { return kept[i]; },
          [&](int i, Count value) { sent[i] = value; });
    }
    for (const int i : wave::by_lane(rank_counts()))
      counts[i] = i < wave::kSize ? first_rows : t_.tokens_per_rank[i];
  }

  // The routes to the experts of earlier peers. Each wave sums them anew, which is quicker than a
  // block barrier. It reads on through this peer's counts, to cache them for write_triples().
  __device__ Routes routes_before(int peer) const {
    const int first = peer * local_experts();
    Routes routes;
    load_ahead<8>(
        wave::by_lane(least(first + local_experts(), tiling_.experts)),
        [&](int e) { return t_.token_per_expert[e]; },
        [&](int e, int32_t count) { routes += Routes::of(count * (e < first ? 1 : 0)); });
    return wave::sum(routes);
  }

  __device__ void write_triples(int peer, Routes before, Count* kept, Count* sent) const {
    for (const int base : Stride<int>{0, local_experts(), wave::kSize}) {
      const int local = base + wave::lane();
      const int expert = peer * local_experts() + local;
      const bool real = local < local_experts() && expert < tiling_.experts;
      const Routes count = Routes::of(real ? t_.token_per_expert[expert] : 0);
      Routes through = wave::inclusive_sum(count);
      through += before;
      const Routes below = wave::shuffle(through, (wave::lane() - 1) & (wave::kSize - 1));
      const uint32_t offset = wave::lane() == 0 ? before.value : below.value;
      before = wave::broadcast(through, wave::kSize - 1);
      if (local >= local_experts()) continue;

      const bool holds_count = tiling_.exact.holds(count.value);
      const bool holds_offset = tiling_.exact.holds(offset);
      const int32_t triple[kTriple]{holds_count ? static_cast<int32_t>(count.value) : -1,
                                    holds_offset ? static_cast<int32_t>(offset) : -1,
                                    tiling_.num_tokens};
      TILEMOE_UNROLL
      for (int i = 0; i < kTriple; ++i)
        kept[local * kTriple + i] = sent[local * kTriple + i] = encode(triple[i]);
      if (real) t_.send_data_offset[expert] = static_cast<int32_t>(offset);
      if (!holds_count || !holds_offset) report_inexact(link_.rank(), expert);
    }
  }

  // Element i of a payload's row counts and of its slice, paired so that their loads overlap.
  struct Entry {
    int32_t rows;
    Count value;
  };

  __device__ void receive(int peer) const {
    const int entries = slice_ < rank_counts() ? rank_counts() : slice_;
    int inexact = -1;
    const auto deliver = [&](int i, Entry entry) {
      if (i < rank_counts()) t_.rank_counts[peer * link_.ranks() + i] = entry.rows;
      if (i >= slice_) return;
      static_cast<Count*>(t_.recv_data)[peer * slice_ + i] = entry.value;
      if (sends(kSendsTriples) && is_negative(entry.value))
        inexact = (link_.rank() * slice_ + i) / kTriple;
    };
    const bool ok = link_.receive(peer, [&](const void* payload) {
      const auto* counts = static_cast<const int32_t*>(payload);
      const auto* sent = reinterpret_cast<const Count*>(counts + link_.ranks());
      load_ahead<4>(
          wave::by_lane(entries),
          [&](int i) { return Entry{counts[least(i, link_.ranks() - 1)], sent[i]}; }, deliver);
      return FaultCause{};
    });
    if (ok && inexact >= 0) report_inexact(peer, inexact);
    for (const int i : wave::by_lane(ok ? 0 : entries)) deliver(i, {});
  }

  __device__ static Count encode(int32_t value) {
    if constexpr (std::is_integral_v<Count>) {
      return value;
    } else {
      return from_float<Count>(static_cast<float>(value));
    }
  }

  __device__ static bool is_negative(Count value) {
    if constexpr (std::is_integral_v<Count>) {
      return value < 0;
    } else {
      return to_float(value) < 0;
    }
  }

  __device__ void report_inexact(int sender, int expert) const {
    faults::warn(link_, FaultKind::kInexact, sender, expert, 0,
                 tiling_.link.signature[kFieldDType]);
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const Link link_;
  const int slice_;  // Elements of send_data for one peer.
};

template <class Count>
TILEMOE_KERNEL(kExchangeThreads)
void notify_dispatch(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling,
                     TILEMOE_IN Context context) {
  NotifyDispatch<Count>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kFloat16, kernel_entry<notify_dispatch<Half>>()},
                                             {kBFloat16, kernel_entry<notify_dispatch<BFloat16>>()},
                                             {kFloat32, kernel_entry<notify_dispatch<float>>()},
                                             {kInt32, kernel_entry<notify_dispatch<int32_t>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::notify_dispatch
