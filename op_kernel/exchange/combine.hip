// Returns each received row from its owner, the rank of its experts, to its origin, the rank that
// dispatched the token, and sums a token's rows there.
//
// Pull: a header says that the sender's rows are in its combine buffer. Each origin then reads and
// sums a token's rows in one pass, and its done flags free the owners' buffers.
// Push: a header says that the sender's landing buffer is free. Each owner writes its rows there,
// and after all done flags the origin sums locally, with the same code and so the same bits.
//
// A payload is the sender's row of the handle's counts, which exposes handles that do not match.
#include "tiling/exchange/combine.h"

#include "op_kernel/exchange/peer_counts.h"
#include "op_kernel/exchange/sum.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/rows.h"

namespace tilemoe::ops::combine {
namespace {

enum class Way { kPull, kPush };

// L2 prefetch of what the headers need, before the PDL wait: the experts' weights have evicted it.
__device__ void prefetch_handle(const Tensors& t, int ranks) {
  if (block::index() != 0 || wave::index() != wave::count() - 1) return;
  prefetch_bytes(t.rank_counts, ranks * ranks * int{sizeof(int32_t)});
  if (t.dispatch_id != nullptr) prefetch_bytes(t.dispatch_id, sizeof(int32_t));
}

template <class T, Way kWay>
class Combine {
 public:
  __device__ Combine(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors),
        tiling_(tiling),
        window_(tiling.link.window),
        link_(tiling.link, context),
        peers_(link_, tiling.shared_peers),
        x_(rows_of(tensors.x, sizeof(T))),
        y_(rows_of(tensors.y, sizeof(T))) {}

  __device__ void process() const {
    const bool staging = kWay == Way::kPull && x_.data != link_.own(window_.combine_x);
    const bool announces = link_.runs(kAnnounce) && block::index() == 0;
    // The dispatch id and the windows' addresses load along with the epoch.
    const Identity identity(tiling_.link, nullptr, announces ? t_.dispatch_id : nullptr, nullptr);
    peers_.start();
    block::sync();
    if (announces && !staging) announce(identity);
    const Slot first_slot = slot_for(grid::wave());  // Loads while the headers are in flight.
    bool ok = read_handle();
    if (link_.runs(kAnnounce) && staging && ok) {
      stage();
      link_.barrier_arrive(kFirstBarrier);
      link_.mark(kStaged);
      if (announces && link_.barrier_wait(kFirstBarrier)) announce(identity);
    }

    if (link_.runs(kTransfer)) {
      if (ok && kWay == Way::kPull && !staging) prefetch();
      ok = ok && read_headers();
      if (ok && kWay == Way::kPush) push();
      if (ok && kWay == Way::kPull) sum(first_slot);
      if (ok) link_.signal_done<kWay == Way::kPush>();
    }

    if (link_.runs(kFinish)) {
      // Launched on its own, the finish step must compare its signature with the posted ones too.
      if (!link_.runs(kTransfer)) ok = ok && read_headers();
      if (kWay == Way::kPush || block::index() == 0) ok = ok && link_.await_done();
      if (ok && kWay == Way::kPush) sum(first_slot);
      if (ok) link_.close();
    }
  }

 private:
  __device__ int64_t row_bytes() const { return tiling_.sum_pieces.row_bytes; }
  __device__ const int32_t* counts_of(int source) const {
    return t_.rank_counts + source * link_.ranks();
  }

  __device__ void announce(const Identity& identity) const {
    if (block::thread() == 0) link_.control().next_item = 2 * grid::waves();
    link_.post({0, link_.ranks()}, identity, [&](int /*peer*/, void* payload) {
      for (const int i : wave::by_lane(link_.ranks()))
        static_cast<int32_t*>(payload)[i] = counts_of(link_.rank())[i];
    });
  }

  __device__ bool read_handle() const {
    bool ok = true;
    for (const int source : block::by_wave(link_.ranks()))
      ok &= link_.accepts(source, peers_.add(source, counts_of(source)));
    if (!block::all(ok)) return false;
    if (peers_.received() <= tiling_.rows) return true;
    if (block::thread() == 0)
      faults::poison(link_, FaultKind::kFewRows, link_.rank(), 0, peers_.received(), tiling_.rows);
    return false;
  }

  __device__ bool read_headers() const {
    return link_.receive_all([&](int source, const void* payload) {
      return peers_.compare(source, static_cast<const int32_t*>(payload), t_.rank_counts);
    });
  }

  // While the headers are in flight, the owner prefetches into L2 the rows that each origin will
  // pull first. A quarter of the waves request about as much as memory delivers in that time.
  __device__ void prefetch() const {
    const Pieces& pieces = tiling_.copy_pieces;
    const Peer& origin = peers_[grid::wave() % link_.ranks()];
    const int item = grid::wave() / link_.ranks();
    const int row = item / pieces.per_row;
    const int piece = item % pieces.per_row;
    if (wave::index() >= wave::count() / 4) return;
    if (row >= origin.received || row_bytes() % sizeof(Word) != 0) return;
    wave::prefetch(x_[origin.first_received + row] + pieces.offset(piece), pieces.bytes(piece));
  }

  __device__ void stage() const {
    const Rows<std::byte> buffer{link_.own(window_.combine_x), row_bytes()};
    copy_rows(peers_.received(), tiling_.copy_pieces, x_.alignment(),
              [&](int row) { return RowCopy{x_[row], buffer[row]}; });
  }

  // Each rank starts with its own rows and wraps around, so that the ranks do not all write to one
  // origin at once.
  __device__ void push() const {
    const int rows = peers_.received();
    const int start = peers_[link_.rank()].first_received;
    copy_rows(rows, tiling_.copy_pieces, x_.alignment(), [&](int i) {
      const int row = (start + i) % rows;
      const Peer& origin = peers_[peers_.source_of(row)];
      return RowCopy{
          x_[row], landing(as_global(origin.window), {link_.rank(), row - origin.first_received})};
    });
  }

  __device__ std::byte* landing(std::byte* window, Slot slot) const {
    return window_.landing.in(window) + (slot.rank * link_.max_tokens() + slot.index) * row_bytes();
  }

  // Where the origin finds the row of one of its routes.
  __device__ const std::byte* row_of(Slot slot) const {
    if constexpr (kWay == Way::kPush) return landing(peers_[link_.rank()].window, slot);
    return window_.combine_x.in(peers_[slot.rank].window) + peers_.row_of(slot) * row_bytes();
  }

  __device__ float weight_of(int token, Slot slot) const {
    if (!tiling_.weighted) return 1;
    const float mine = wave::lane() < tiling_.topk ? t_.topk_weights(token, wave::lane()) : 0.0F;
    return weight_of_rank(mine, slot.rank, tiling_.topk);
  }

  __device__ int items() const { return tiling_.tokens * tiling_.sum_pieces.per_row; }

  __device__ Slot slot_for(int item) const {
    if (item >= items()) return {};
    return Slot::by_lane(t_.token_slots, item / tiling_.sum_pieces.per_row, tiling_.topk);
  }

  // Software-pipelined: a wave holds two pieces and claims a third, so that the work queue's atomic
  // and the load of the slots overlap with the sums of earlier pieces.
  __device__ void sum(Slot next) const {
    const Pieces& pieces = tiling_.sum_pieces;
    const uint64_t alignment = y_.alignment() | pieces.row_bytes;
    for (int item = grid::wave(), following = item + grid::waves(); item < items();) {
      const Slot slot = next;
      next = slot_for(following);
      const bool claims = tiling_.queued && wave::lane() == 0 && following < items();
      const int claimed =
          claims ? atomic::add(&link_.control().next_item, 1) : following + grid::waves();
      const int token = item / pieces.per_row;
      const int piece = item % pieces.per_row;
      const int offset = pieces.offset(piece);
      if (piece == 0) peers_.report_if_bad(token, slot);
      const wave::Mask carriers = peers_.carriers(slot);
      const Addend addend{peers_.covers(slot) ? row_of(slot) + offset : nullptr,
                          weight_of(token, slot)};
      sum_piece<T, kSumRows>(carriers, addend, y_[token] + offset, pieces.bytes(piece), alignment);
      item = following;
      following = wave::broadcast(claimed, 0);
    }
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const WindowLayout& window_;
  const Link link_;
  const PeerCounts peers_;
  const Rows<const std::byte> x_;
  const Rows<std::byte> y_;
};

template <class T, Way kWay>
TILEMOE_KERNEL(kExchangeThreads)
void combine(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  prefetch_handle(tensors, tiling.link.rank_size);
  Combine<T, kWay>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kPullFloat16, kernel_entry<combine<Half, Way::kPull>>()},
             {kPullBFloat16, kernel_entry<combine<BFloat16, Way::kPull>>()},
             {kPullFloat32, kernel_entry<combine<float, Way::kPull>>()},
             {kPushFloat16, kernel_entry<combine<Half, Way::kPush>>()},
             {kPushBFloat16, kernel_entry<combine<BFloat16, Way::kPush>>()},
             {kPushFloat32, kernel_entry<combine<float, Way::kPush>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::combine
