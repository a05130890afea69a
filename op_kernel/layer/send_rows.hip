// The dispatch that overlaps the experts: rows travel in parts, by the experts that need them.
//
// A dispatch of no columns first delivers the routes, and fixes every row's place. Its
// headers have also freed the peers' recv_x. A part then holds the rows whose lowest expert on
// their rank lies in a range, so after each part all rows of the experts up to its end have landed.
// Those experts run while the next part travels. A row still crosses once, and a weight is read
// once.
//
// Each part is a call as link.h describes, whose sending half waits for no peer: the places that it
// writes are free, and nobody reads them before its done flags. The second part's sending half runs
// on a side stream, beside the first experts, and its receiving half after both. Where launches run
// one at a time, the part simply ends before those experts begin.
#include "op_kernel/exchange/peer_counts.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/rows.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {
namespace {

class RowSender {
 public:
  __device__ RowSender(Rows<const std::byte> x, const SendRowsTiling& tiling, const Link& link)
      : tiling_(tiling),
        workspace_(link.context.workspace),
        link_(link),
        peers_(link, tiling.shared_peers),
        x_(x) {}

  // A block sends its share. Returns whether the rank was healthy.
  __device__ bool send() const {
    peers_.start();
    if (!block::all(!link_.poisoned())) return false;
    for (const int source : block::by_wave(link_.ranks()))
      peers_.add(source, tiling_.rank_counts.in(workspace_) + source * link_.ranks());
    block::sync();
    with_widest_unit(x_.alignment() | tiling_.pieces.row_bytes,
                     [&](auto unit) { scatter<decltype(unit)>(); });
    return true;
  }

 private:
  struct Route {
    Slot slot;
    int32_t id = -1;
  };

  __device__ int items() const { return tiling_.tokens * tiling_.pieces.per_row; }

  // Lane k gets route k of the item's token. A route that has a slot has an id of 32 bits.
  __device__ Route route_for(int item) const {
    if (item >= items() || wave::lane() >= tiling_.topk) return {};
    const int route = item / tiling_.pieces.per_row * tiling_.topk + wave::lane();
    return {Slot::at(tiling_.token_slots.in(workspace_), route),
            tiling_.ids.in(workspace_)[int64_t{route} * tiling_.id_words]};
  }

  // The lanes that stand for the ranks which get the token in this part.
  __device__ wave::Mask carriers(Route route) const {
    const bool covered = peers_.covers(route.slot);
    const int local = route.id - route.slot.rank * tiling_.per_rank;
    const wave::Mask to_rank = wave::match(covered ? route.slot.rank : -1);
    const wave::Mask earlier = to_rank & wave::ballot(local < tiling_.experts.begin);
    const wave::Mask by_now = to_rank & wave::ballot(local < tiling_.experts.end);
    return wave::ballot(covered && earlier == 0 && by_now != 0 &&
                        wave::first(to_rank) == wave::lane());
  }

  template <class Unit>
  __device__ void scatter() const {
    const Pieces& pieces = tiling_.pieces;
    Route next = route_for(grid::wave());
    for (const int item : grid::by_wave(items())) {
      const Slot slot = next.slot;
      const wave::Mask targets = carriers(next);
      next = route_for(item + grid::waves());
      if (targets == 0) continue;
      const int piece = item % pieces.per_row;
      const int offset = pieces.offset(piece);
      const std::byte* from = x_[item / pieces.per_row] + offset;
      copy_piece<Unit, kSendRowsDepth>(from, pieces.bytes(piece), [&](auto store) {
        for (wave::Mask left = targets; left != 0; left &= left - 1) {
          const Slot to = wave::broadcast(slot, wave::first(left));
          store(tiling_.link.window.recv_x.in(as_global(peers_[to.rank].window)) +
                peers_.row_of(to) * pieces.row_bytes + offset);
        }
      });
      if (piece == 0) send_scales(item / pieces.per_row, slot, targets);
    }
  }

  __device__ void send_scales(int64_t token, Slot slot, wave::Mask targets) const {
    const int count = tiling_.scale_count;
    for (const int first : Stride<int>{0, count, wave::kSize}) {
      const int column = least(first + wave::lane(), count - 1);
      const uint32_t scale = tiling_.scales.in(workspace_)[token * count + column];
      for (wave::Mask left = targets; left != 0; left &= left - 1) {
        const Slot to = wave::broadcast(slot, wave::first(left));
        std::byte* scales = tiling_.link.window.recv_scales.in(as_global(peers_[to.rank].window));
        if (first + wave::lane() < count)
          reinterpret_cast<uint32_t*>(scales)[peers_.row_of(to) * count + column] = scale;
      }
    }
  }

  const SendRowsTiling& tiling_;
  std::byte* workspace_;
  const Link link_;
  const PeerCounts peers_;
  const Rows<const std::byte> x_;
};

TILEMOE_KERNEL(kExchangeThreads)
void send_rows(TILEMOE_IN Tensors t, TILEMOE_IN SendRowsTiling tiling, TILEMOE_IN Context context) {
  const Link link(tiling.link, context);
  // On one device a rank that is ahead would take its peers' cores for launches that start early.
  // There the headers go with the receiving half, so that all ranks begin their next experts at
  // once.
  const Step posting = tiling.link.one_device ? kFinish : kAnnounce;
  if (link.runs(posting) && block::index() == 0) link.post_headers({});
  bool ok = true;
  if (link.runs(kTransfer)) {
    const auto x = tiling.x.find(rows_of(t.x, tiling.itemsize), context.workspace);
    ok = RowSender(x, tiling, link).send();
    if (ok) link.signal_done();
  }
  if (link.runs(kFinish) && ok && link.receive_headers() && link.await_done()) link.close();
}

const RegisterEarlyKernels kSendKernels(kOp, {{kComposed, kernel_entry<send_rows>(), kSendRows}});

}  // namespace
}  // namespace tilemoe::ops::moe_layer
