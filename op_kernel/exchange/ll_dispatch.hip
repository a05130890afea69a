// Every window has fixed slots for each source rank, so a sender needs nobody's counts: each of its
// blocks lays out the rank's tokens for itself and stores them at once. A call thus costs one
// one-way trip between ranks.
//
// The caller reads the results from the slots, so they cannot be double-buffered as mailboxes are.
// The results must last until their rank's next call has read its inputs, and a sender that has
// finished that call knows that it has. So the rows wait for the peers' headers only if the
// previous call was itself an ll_dispatch.
#include "tiling/exchange/ll_dispatch.h"

#include "op_kernel/exchange/encoder.h"
#include "op_kernel/exchange/link.h"
#include "op_kernel/exchange/received.h"
#include "op_kernel/exchange/slot.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::ops::ll_dispatch {
namespace {

template <bool kQuantises>
class Dispatch {
 public:
  __device__ Dispatch(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors),
        tiling_(tiling),
        window_(tiling.window),
        link_(tiling.link, context),
        encoder_(tiling.encoding, tensors.x, tensors.scales),
        windows_(block::shared(tiling.shared_windows)),
        members_(block::shared(tiling.shared_members)) {}

  __device__ void process() const {
    // The layer's samples and the windows' addresses load along with the epoch. The last call's op
    // loads after the headers have gone, as they would wait for it.
    const bool announces = link_.runs(kAnnounce) && block::index() == 0;
    const Identity identity =
        announces ? Identity(tiling_.link, t_.layer_id, nullptr, t_.dispatch_id) : Identity();
    for (const int peer : block::by_thread(link_.ranks())) windows_[peer] = link_.window_of(peer);
    if (announces) link_.post_headers(identity);
    const bool slots_in_use = link_.follows(Collective::kLlDispatch);
    if (link_.runs(kTransfer)) lay_out();
    bool ok = block::all(!link_.poisoned());
    const bool waits = link_.runs(kTransfer) && slots_in_use;
    if (ok && waits) ok = link_.receive_headers();
    if (link_.runs(kTransfer) && ok) {
      send_routing();
      send_rows();
      link_.signal_done();
    }
    if (link_.runs(kFinish)) finish(ok, waits);
  }

 private:
  __device__ int topk() const { return tiling_.topk.value; }
  __device__ int slots() const { return tiling_.slots.value; }
  __device__ int all_slots() const { return link_.ranks() * slots(); }
  __device__ int items() const { return tiling_.tokens * tiling_.pieces_per_row.value; }

  __device__ int64_t id_of(int token, int k) const {
    return Ids{t_.topk_ids, tiling_.wide_ids}(token, k);
  }

  // The rank that holds expert `id`, or -1 if the id names no expert.
  __device__ int rank_of(int64_t id) const {
    if (id < 0 || id >= tiling_.experts) return -1;
    return tiling_.experts_per_rank.quotient(static_cast<int32_t>(id));
  }

  __device__ Members& members(int rank, uint32_t token) const {
    return members_[rank * tiling_.words + token / 32];
  }

  __device__ bool goes_to(int rank, uint32_t token) const {
    return (members(rank, token).bits >> token % 32 & 1) != 0;
  }

  // How many earlier tokens go to the rank. `token` may be the one past the last.
  __device__ int before(int rank, uint32_t token) const {
    const Members word = members(rank, token);
    return word.before + count_bits(word.bits & ((1U << token % 32) - 1));
  }

  // L2 prefetch of the first pieces of x, while the headers are in flight. Issued earlier, it would
  // delay the loads of topk_ids.
  __device__ void prefetch() const {
    constexpr int kPiecesPerWave = 4;
    for (const int item : grid::by_wave(least(items(), kPiecesPerWave * grid::waves()))) {
      encoder_.prefetch(tiling_.pieces_per_row.quotient(item),
                        tiling_.pieces_per_row.remainder(item));
    }
  }

  // Fills `members_`. A block barrier must come before it is read.
  __device__ void lay_out() const {
    for (const int i : block::by_thread(link_.ranks() * tiling_.words)) members_[i] = {};
    block::sync();
    load_ahead<2>(
        block::by_thread(tiling_.tokens * topk()),
        [&](int route) {
          return id_of(tiling_.topk.quotient(route), tiling_.topk.remainder(route));
        },
        [&](int route, int64_t id) {
          const uint32_t token = tiling_.topk.quotient(route);
          if (rank_of(id) >= 0) atomic::bit_or(&members(rank_of(id), token).bits, 1U << token % 32);
        });
    block::sync();
    for (const int peer : block::by_thread(link_.ranks())) {
      int count = 0;
      for (const int word : one_by_one(tiling_.words)) {
        members(peer, word * 32).before = count;
        count += count_bits(members(peer, word * 32).bits);
      }
    }
    prefetch();
    link_.mark(kLaidOut);
  }

  // Writes ids, weights and origins, a thread for each (peer, token, k). A token that does not go
  // to the peer, or is past this rank's last, blanks one unused slot there, so every slot is
  // written once. The grid's last waves take the first items, as they have fewer rows to send.
  __device__ void send_routing() const {
    const int from_last = grid::waves() - 1 - grid::wave();
    for (const int i : Stride<int>{from_last * wave::kSize + wave::lane(), all_slots() * topk(),
                                   grid::threads()}) {
      const int k = tiling_.topk.remainder(i);
      const int token = tiling_.slots.remainder(tiling_.topk.quotient(i));
      const int peer = tiling_.slots.quotient(tiling_.topk.quotient(i));
      const bool real = token < tiling_.tokens;
      const int64_t id = real ? id_of(token, k) : -1;
      const float weight = real && tiling_.has_weights ? t_.topk_weights(token, k) : 0.0F;
      if (real && peer == link_.rank()) write_handle(token, k, id);

      // A failed peer writes nothing, so this rank blanks that peer's slots in its own window.
      const bool lives = !link_.failed(peer);
      const int source = lives ? link_.rank() : peer;
      std::byte* window = as_global(windows_[lives ? peer : link_.rank()]);
      const int count = lives ? before(peer, tiling_.tokens) : 0;
      const int earlier = lives && real ? before(peer, token) : count;
      const bool goes = lives && real && goes_to(peer, token);
      const bool here = goes && rank_of(id) == peer;

      const int row = source * slots() + (goes ? earlier : count + token - earlier);
      store_id(window_.recv_topk_ids.in(window), tiling_.wide_ids, row * topk() + k,
               here ? static_cast<int32_t>(id) - peer * tiling_.experts_per_rank.value : -1);
      if (tiling_.has_weights)
        window_.recv_topk_weights.in(window)[row * topk() + k] = here ? weight : 0.0F;
      if (k == 0) window_.recv_src.in(window)[row] = goes ? source * slots() + token : -1;
      if (k == 0 && token == 0) window_.recv_rows.in(window)[source] = count;
    }
  }

  __device__ void write_handle(int token, int k, int64_t id) const {
    const int rank = rank_of(id);
    Slot{rank, rank < 0 ? -1 : before(rank, token)}.store(t_.token_slots, token * topk() + k);
    if (rank < 0 && id != -1)
      faults::warn(link_, FaultKind::kBadId, link_.rank(), token, id, tiling_.experts);
  }

  __device__ void send_rows() const {
    for (const int item : grid::by_wave(items())) {
      const int token = tiling_.pieces_per_row.quotient(item);
      const int64_t id = wave::lane() < topk() ? id_of(token, wave::lane()) : -1;
      encoder_.send(token, tiling_.pieces_per_row.remainder(item), [&](auto visit) {
        const int rank = rank_of(id);
        for (wave::Mask left = wave::ballot(rank >= 0 && !link_.failed(rank)); left != 0;) {
          const int peer = wave::broadcast(rank, wave::first(left));
          left &= ~wave::ballot(rank == peer);
          std::byte* window = as_global(windows_[peer]);
          visit(parcel_at(tiling_.encoding, window_.recv_x.in(window),
                          window_.recv_scales.in(window),
                          link_.rank() * slots() + before(peer, token)));
        }
      });
    }
  }

  // If every output is a view of the window, only block 0 waits for the done flags, and the other
  // blocks exit to free their cores.
  __device__ void finish(bool ok, bool has_headers) const {
    const bool copy_x = t_.recv_x != nullptr && t_.recv_x != link_.own(window_.recv_x);
    const SideWords side{topk() * (tiling_.wide_ids ? 2 : 1), topk(), tiling_.encoding.scales};
    bool copying = copy_x;
    for_each_side_copy(link_, t_, window_, side, [&](auto...) { copying = true; });
    if (ok && (copying || block::index() == 0))
      ok = (has_headers || link_.receive_headers()) && link_.await_done();

    const int32_t* rows = link_.own(window_.recv_rows);
    for (const int source : block::by_thread(block::index() == 0 ? link_.ranks() : 0))
      t_.recv_rows[source] = ok ? rows[source] : 0;
    if (!ok) {
      for (const int i : block::by_thread(block::index() == 0 ? all_slots() * topk() : 0))
        store_id(t_.recv_topk_ids, tiling_.wide_ids, i, -1);
      return;
    }

    if (copy_x) copy_out(rows);
    for_each_side_copy(link_, t_, window_, side,
                       [&](uint32_t* to, const uint32_t* from, int words) {
                         for (const int64_t i : grid::by_thread(int64_t{all_slots()} * words))
                           to[i] = from[i];
                       });
    link_.close();
  }

  __device__ void copy_out(const int32_t* rows) const {
    const Pieces& pieces = tiling_.encoding.pieces;
    const Rows<const std::byte> arrived{link_.own(window_.recv_x), pieces.row_bytes};
    const Rows<std::byte> out{static_cast<std::byte*>(t_.recv_x), pieces.row_bytes};
    with_widest_unit(out.alignment(), [&](auto unit) {
      for (const int item : grid::by_wave(all_slots() * pieces.per_row)) {
        const int row = tiling_.pieces_per_row.quotient(item);
        const int piece = tiling_.pieces_per_row.remainder(item);
        if (tiling_.slots.remainder(row) >= rows[tiling_.slots.quotient(row)]) continue;
        copy_piece<decltype(unit), kSendDepth>(
            arrived[row] + pieces.offset(piece), pieces.bytes(piece),
            [&](auto store) { store(out[row] + pieces.offset(piece)); });
      }
    });
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const LowLatencyWindow& window_;
  const Link link_;
  const Encoder<kQuantises> encoder_;
  std::byte** windows_;
  Members* members_;
};

template <bool kQuantises>
TILEMOE_KERNEL(kExchangeThreads)
void ll_dispatch(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  Dispatch<kQuantises>(tensors, tiling, context).process();
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kCopy, kernel_entry<ll_dispatch<false>>()},
                                             {kQuantise, kernel_entry<ll_dispatch<true>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::ll_dispatch
