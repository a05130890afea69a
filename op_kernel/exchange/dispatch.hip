// Block 0 posts the rank's counts: a payload is its R row counts, then the counts of the reader's L
// experts. From all headers every block knows where this rank's rows start on each peer, so a wave
// reads a piece of a token once and stores it straight into its final row on each of its ranks.
#include "tiling/exchange/dispatch.h"

#include "op_kernel/exchange/dispatch_layout.h"
#include "op_kernel/exchange/peer_counts.h"
#include "op_kernel/exchange/received.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/rows.h"

namespace tilemoe::ops::dispatch {
namespace {

template <Key kKey>
class Dispatch {
 public:
  __device__ Dispatch(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors),
        tiling_(tiling),
        window_(tiling.link.window),
        workspace_(context.workspace),
        link_(tiling.link, context),
        peers_(link_, tiling.shared_peers),
        x_(rows_of(tensors.x, tiling.itemsize)),
        slots_(kKey == kReplay ? tensors.token_slots : tensors.token_slots_out) {}

  __device__ void process() const {
    if (link_.runs(kAnnounce)) announce();
    if (!link_.runs(kTransfer) && !link_.runs(kFinish)) return;

    bool ok = read_headers();
    if (kKey == kAllLayOut && ok) ok = link_.barrier_wait(kSecondBarrier, 1);
    if (link_.runs(kTransfer) && ok) {
      if (block::index() == 0) write_counts(true);
      send_routing();
      with_widest_unit(alignment(), [&](auto unit) { scatter<decltype(unit)>(); });
      link_.signal_done();
    }
    if (link_.runs(kFinish)) finish(ok);
  }

 private:
  __device__ int tokens() const { return tiling_.layout.tokens.total; }
  __device__ int topk() const { return tiling_.layout.topk; }
  __device__ int local_experts() const { return tiling_.layout.experts_per_rank; }
  __device__ int counted_experts() const { return kKey == kReplay ? 0 : local_experts(); }
  __device__ int items() const { return tokens() * tiling_.pieces.per_row; }
  __device__ uint64_t alignment() const { return x_.alignment() | tiling_.pieces.row_bytes; }

  __device__ void announce() const {
    if (grid::thread() == 0) link_.control().next_item = grid::waves();
    const Identity identity = block::index() == 0 ? Identity(tiling_.link, t_.layer_id,
                                                             t_.dispatch_id, t_.dispatch_id_out)
                                                  : Identity();
    const dispatch_layout::Layout layout(tiling_.layout, t_.topk_ids, t_.token_slots_out, nullptr);
    if constexpr (kKey == kAllLayOut) {
      layout.count_into(workspace_);
      link_.barrier_arrive(kFirstBarrier);
      if (!link_.barrier_wait(kFirstBarrier)) return;
      if (block::index() != 0) {
        layout.rebase(workspace_);
        link_.barrier_arrive(kSecondBarrier);
        return;
      }
      int32_t* counts = block::shared(tiling_.layout.shared_counts);
      for (const int i : block::by_thread(layout.columns()))
        counts[i] = layout.total(workspace_, i, block::count());
      block::sync();
      post(identity, counts);
    } else if (block::index() == 0) {
      post(identity,
           kKey == kReplay ? t_.rank_counts + link_.rank() * link_.ranks() : layout.count());
    }
  }

  // The header that this rank sends itself also releases block 0's token_slots, and the reset work
  // queue, to the rank's other blocks.
  __device__ void post(const Identity& identity, const int32_t* counts) const {
    const int ranks = link_.ranks();
    link_.mark(kLaidOut);
    link_.post({0, ranks}, identity, [&](int peer, void* payload) {
      auto* words = static_cast<int32_t*>(payload);
      for (const int i : wave::by_lane(ranks)) words[i] = counts[i];
      for (const int i : wave::by_lane(counted_experts())) {
        const int expert = peer * local_experts() + i;
        words[ranks + i] = expert < tiling_.layout.experts ? counts[ranks + expert] : 0;
      }
    });
  }

  // A block writes the output counts. They are zeros unless `ok`, so that kernels after a failed
  // call find nothing to do.
  __device__ void write_counts(bool ok) const {
    const int ranks = link_.ranks();
    const auto word = [&](int source, int i) {
      return ok ? static_cast<const int32_t*>(link_.payload(source))[i] : 0;
    };
    if (block::thread() == 0) {
      const int rows = ok ? peers_.received() : 0;
      if (rows > tiling_.capacity)
        faults::warn(link_, FaultKind::kCapacity, link_.rank(), 0, rows, tiling_.capacity);
      *t_.recv_rows = least(rows, tiling_.capacity);
    }
    for (const int i : block::by_thread(kKey == kReplay ? 0 : ranks * ranks))
      t_.rank_counts_out[i] = word(i / ranks, i % ranks);
    for (const int i : block::by_thread(counted_experts())) {
      int32_t routes = 0;
      for (int source = 0; source < ranks; ++source) routes += word(source, ranks + i);
      t_.recv_tokens_per_expert[i] = routes;
    }
  }

  __device__ void prefetch(int item) const {
    const Pieces& pieces = tiling_.pieces;
    if (item >= items() || alignment() % sizeof(Word) != 0) return;
    const int piece = item % pieces.per_row;
    wave::prefetch(x_[item / pieces.per_row] + pieces.offset(piece), pieces.bytes(piece));
  }

  __device__ bool read_headers() const {
    peers_.start();
    block::sync();
    // L2 prefetch of the first pieces of x, while the headers are in flight. Issued earlier, it
    // would delay block 0's loads of topk_ids.
    if (link_.runs(kTransfer)) {
      for (const int item :
           grid::by_wave((tiling_.lookahead > 0 ? tiling_.lookahead : 1) * grid::waves()))
        prefetch(item);
    }
    return link_.receive_all([&](int source, const void* payload) {
      return peers_.add(source, static_cast<const int32_t*>(payload),
                        kKey == kReplay ? t_.rank_counts : nullptr);
    });
  }

  // Waves claim pieces from an atomic work queue, since tokens differ in cost and cores differ in
  // bandwidth.
  template <class Unit>
  __device__ void scatter() const {
    const Pieces& pieces = tiling_.pieces;
    for (int item = grid::wave(); item < items();) {
      const int token = item / pieces.per_row;
      const int piece = item % pieces.per_row;
      const int offset = pieces.offset(piece);
      const Slot slot = Slot::by_lane(slots_, token, topk());
      copy_piece<Unit, kLargeDepth>(x_[token] + offset, pieces.bytes(piece), [&](auto store) {
        for_each_row(slot, [&](int peer, int64_t row) {
          store(window_.recv_x.in(as_global(peers_[peer].window)) + row * pieces.row_bytes +
                offset);
        });
      });
      if (piece == 0 && tiling_.scales > 0) send_scales(token, slot);
      if (items() <= grid::waves()) break;
      if (tiling_.lookahead > 0) prefetch(item + tiling_.lookahead * grid::waves());
      item = wave::broadcast(wave::lane() == 0 ? atomic::add(&link_.control().next_item, 1) : 0, 0);
    }
  }

  // Calls `visit(peer, row)` for each rank that the token goes to.
  template <class Visit>
  __device__ void for_each_row(Slot slot, Visit visit) const {
    for (wave::Mask left = peers_.carriers(slot); left != 0; left &= left - 1) {
      const Slot target = wave::broadcast(slot, wave::first(left));
      visit(target.rank, peers_.row_of(target));
    }
  }

  __device__ void send_scales(int token, Slot slot) const {
    for_each_row(slot, [&](int peer, int64_t row) {
      auto* to =
          reinterpret_cast<uint32_t*>(window_.recv_scales.in(as_global(peers_[peer].window))) +
          row * tiling_.scales;
      for (const int i : wave::by_lane(tiling_.scales)) to[i] = t_.scales.as<uint32_t>()(token, i);
    });
  }

  struct Route {
    int64_t id = -1;
    float weight = 0;
    Slot slot;
  };

  __device__ Route load_route(int token, int k) const {
    return {tiling_.id_bytes == 0 ? -1 : Ids{t_.topk_ids, tiling_.layout.wide_ids}(token, k),
            tiling_.has_weights ? t_.topk_weights(token, k) : 0.0F,
            Slot::at(slots_, token * topk() + k)};
  }

  // Sends ids, weights and origins before the rows and in batches, so that neighbouring stores
  // merge in the cache. Interleaved with the rows, each small store would reach memory alone. Half
  // the waves do this, a lane for each route, while the others start on the rows.
  __device__ void send_routing() const {
    const int batch_tokens = wave::kSize / topk();
    const int in_batch = wave::lane() / topk();
    const int k = wave::lane() % topk();
    const auto token_of = [&](int batch) {
      return in_batch < batch_tokens ? batch * batch_tokens + in_batch : tokens();
    };
    const int waves = ceil_div(wave::count(), items() > 0 ? 2 : 1);
    if (wave::index() >= waves) return;
    load_ahead<4>(
        Stride<int>{block::index() * waves + wave::index(), ceil_div(tokens(), batch_tokens),
                    block::count() * waves},
        [&](int batch) {
          return token_of(batch) < tokens() ? load_route(token_of(batch), k) : Route{};
        },
        [&](int batch, const Route& route) { send_batch(token_of(batch), k, route); });
  }

  // Serves one peer at a time: a batch's rows are consecutive there, so the stores coalesce.
  __device__ void send_batch(int token, int k, const Route& route) const {
    const bool valid = route.id >= -1 && route.id < tiling_.layout.experts;
    const int id = valid ? static_cast<int>(route.id) : -1;
    const Slot slot = peers_.covers(route.slot) ? route.slot : Slot{};
    const wave::Mask token_lanes = ~wave::Mask{0} >> (wave::kSize - topk()) << (wave::lane() - k);
    for (wave::Mask left = wave::ballot(slot.rank >= 0); left != 0;) {
      const int peer = wave::broadcast(slot.rank, wave::first(left));
      const wave::Mask to_peer = wave::ballot(slot.rank == peer);
      left &= ~to_peer;
      const wave::Mask of_token = to_peer & token_lanes;
      const int index = wave::shuffle(slot.index, of_token == 0 ? 0 : wave::first(of_token));
      if (of_token == 0) continue;

      const int64_t row = peers_.row_of({peer, index});
      std::byte* window = as_global(peers_[peer].window);
      const int local = id - peer * local_experts();
      const bool here = local >= 0 && local < local_experts();
      const int64_t at = row * topk() + k;
      if (k == 0) window_.recv_src.in(window)[row] = link_.rank() * link_.max_tokens() + token;
      if (tiling_.id_bytes != 0)
        store_id(window_.recv_topk_ids.in(window), tiling_.layout.wide_ids, at, here ? local : -1);
      if (tiling_.has_weights)
        window_.recv_topk_weights.in(window)[at] = here ? route.weight : 0.0F;
    }
    if constexpr (kKey == kReplay) peers_.report_if_bad(token, route.slot);
    if (!valid)
      faults::warn(link_, FaultKind::kBadId, link_.rank(), token, route.id, tiling_.layout.experts);
  }

  __device__ void clear_ids(Stride<int64_t> ids, int64_t first) const {
    if (tiling_.id_bytes == 0) return;
    for (const int64_t i : ids) store_id(t_.recv_topk_ids, tiling_.layout.wide_ids, first + i, -1);
  }

  // If every output is a view of the window, only block 0 waits for the done flags, and the other
  // blocks exit to free their cores.
  __device__ void finish(bool ok) const {
    const int rows = ok ? least(peers_.received(), tiling_.capacity) : 0;
    clear_ids(grid::by_thread(int64_t{tiling_.capacity - rows} * topk()), int64_t{rows} * topk());

    const Rows<const std::byte> arrived{link_.own(window_.recv_x), tiling_.pieces.row_bytes};
    const Rows<std::byte> out{static_cast<std::byte*>(t_.recv_x), tiling_.pieces.row_bytes};
    const bool copy_x = out.data != nullptr && out.data != arrived.data;
    const SideWords side{topk() * tiling_.id_bytes / 4, topk(), tiling_.scales};
    bool copying = copy_x;
    for_each_side_copy(link_, t_, window_, side, [&](auto...) { copying = true; });
    if (ok && (copying || block::index() == 0)) ok = link_.await_done();
    if (!ok) {
      if (block::index() != 0) return;
      write_counts(false);
      clear_ids(block::by_thread(int64_t{rows} * topk()), 0);
      return;
    }

    if (copy_x)
      copy_rows(rows, tiling_.pieces, out.alignment(),
                [&](int row) { return RowCopy{arrived[row], out[row]}; });
    for_each_side_copy(link_, t_, window_, side,
                       [&](uint32_t* to, const uint32_t* from, int words) {
                         for (const int64_t i : grid::by_thread(int64_t{rows} * words))
                           to[i] = from[i];
                       });
    link_.close();
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const WindowLayout& window_;
  std::byte* workspace_;
  const Link link_;
  const PeerCounts peers_;
  const Rows<const std::byte> x_;
  const int32_t* slots_;
};

template <Key kKey>
TILEMOE_KERNEL(kExchangeThreads)
void dispatch(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  Dispatch<kKey>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kOneLaysOut, kernel_entry<dispatch<kOneLaysOut>>()},
                                             {kAllLayOut, kernel_entry<dispatch<kAllLayOut>>()},
                                             {kReplay, kernel_entry<dispatch<kReplay>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::dispatch
