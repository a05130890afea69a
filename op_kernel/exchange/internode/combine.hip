// The rows of the combines: from their owners to the relays, and summed there and at the origin.
// Each sum is in the order in which the token's routes first name its terms.
#include "op_kernel/exchange/internode/origin.h"
#include "op_kernel/exchange/internode/round.h"
#include "op_kernel/exchange/sum.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/rows.h"

namespace tilemoe::internode {
namespace {

__device__ void copy_bytes(const std::byte* from, std::byte* to, int bytes, uint64_t alignment) {
  with_widest_unit(alignment, [&](auto unit) {
    copy_piece<decltype(unit), kRowDepth>(from, bytes, [&](auto store) { store(to); });
  });
}

// The routes of an entry that have a row: all by expert, and otherwise the first to each rank.
// Their rows land one after the other.
__device__ wave::Mask routes_with_rows(const Tiling& tiling, const Route& route) {
  return tiling.form == Form::kByExpert ? wave::ballot(route.rank >= 0) : first_of_each(route.rank);
}

// Where the rows for the entries of `source` land, on its relay.
__device__ Rows<std::byte> landing_of(const Round& round, const Tiling& tiling, int source) {
  const int64_t row_bytes = tiling.sum_pieces.row_bytes;
  std::byte* window = round.relay_of(source);
  const int node = round.node_of(source);
  if (tiling.invariant) return {round.body_for(kBack, node, window), row_bytes};
  return {tiling.landing.in(window) + node * row_bytes * tiling.round_tokens * tiling.depth,
          row_bytes};
}

template <class T>
class ReturnRows {
 public:
  __device__ ReturnRows(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors), tiling_(tiling), round_(tiling, context), link_(tiling.link, context) {}

  __device__ void process() const {
    bool ok = block::all(!link_.poisoned());
    if (ok) {
      round_.for_each_entry([&](int source, int number, std::byte* entry) {
        ok = ok && answer(source, number, entry);
      });
    }
    if (!block::all(ok)) return;
    link_.signal_done();
    if (block::index() != 0 || link_.await_done()) link_.advance();
  }

 private:
  __device__ Rows<const std::byte> x() const {
    if (!tiling_.dense_x) return rows_of(t_.x, sizeof(T));
    return {static_cast<const std::byte*>(t_.x.data), tiling_.sum_pieces.row_bytes};
  }

  // The rows or tokens that this rank holds of a source.
  __device__ int held_of(int source) const {
    if (tiling_.form != Form::kRows) return t_.recv_rows[source];
    const int32_t* starts = link_.own(tiling_.window.starts);
    return starts[source + 1] - starts[source];
  }

  // The row of x for route k of the token that is `nth` among a source's here, or -1.
  __device__ int row_of(int source, int nth, int k) const {
    if (tiling_.form == Form::kRows) return link_.own(tiling_.window.starts)[source] + nth;
    const int slot = source * tiling_.max_tokens + nth;
    return tiling_.form == Form::kSlots ? slot : t_.slot_map[slot * tiling_.topk + k];
  }

  // A wave pushes the rows that an entry asks of this rank. Returns whether the handle was valid.
  __device__ bool answer(int source, int number, std::byte* entry) const {
    const Route route = round_.route_by_lane(entry);
    const wave::Mask with_rows = routes_with_rows(tiling_, route);
    const int token = *tiling_.entry.token.in(entry);
    const bool sums = tiling_.form == Form::kConverted;
    const int bytes = tiling_.sum_pieces.row_bytes;
    const uint64_t alignment = x().alignment() | bytes;

    for (wave::Mask left = with_rows & wave::ballot(route.rank == tiling_.rank); left != 0;
         left &= left - 1) {
      const int k = wave::first(left);
      const int index = wave::broadcast(route.index, k);
      const int nth = tiling_.form == Form::kByExpert ? token : index;
      const bool known = nth >= 0 && nth < held_of(source);
      const bool asks = known && (sums ? wave::lane() < tiling_.topk : wave::lane() == k);
      const int row = asks ? row_of(source, nth, wave::lane()) : -1;
      const FaultKind fault =
          row < -1 || row >= tiling_.rows ? FaultKind::kBadRow : FaultKind::kNone;
      if (!link_.accepts(round_.for_link(source), {fault, 0, row, tiling_.rows})) return false;

      const wave::Mask held = wave::ballot(row >= 0);
      if ((sums ? !known : held == 0) && wave::lane() == 0) {
        store_relaxed(tiling_.window.missing.in(round_.relay_of(source)) + round_.node_of(source),
                      MissingRow{token, tiling_.rank, index}.word());
      }
      std::byte* to = landing_of(
          round_, tiling_, source)[int64_t{number} * tiling_.depth + lanes_below(with_rows, k)];
      if (!sums && held != 0) {
        copy_bytes(x()[wave::broadcast(row, k)], to, bytes, alignment);
        continue;
      }
      // A missing row is the sum of none.
      const bool weighted = row >= 0 && t_.recv_topk_weights != nullptr;
      const int at =
          (source * tiling_.max_tokens + (known ? nth : 0)) * tiling_.topk + wave::lane();
      sum_piece<T, kOwnerRows>(held,
                               {x()[greatest(row, 0)], weighted ? t_.recv_topk_weights[at] : 1}, to,
                               bytes, alignment);
    }
    return true;
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const Round round_;
  const Link link_;
};

template <class T>
TILEMOE_KERNEL(kExchangeThreads)
void return_rows(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  ReturnRows<T>(tensors, tiling, context).process();
}

template <class T>
TILEMOE_KERNEL(kExchangeThreads)
void sum_on_node(TILEMOE_IN Tensors /*tensors*/, TILEMOE_IN Tiling tiling,
                 TILEMOE_IN Context context) {
  const Round round(tiling, context, kBack);
  const Pieces& pieces = tiling.sum_pieces;
  const bool ok = block::all(load_relaxed(&round.call().control().poisoned) == 0);
  const auto entries_of = [&](int node) {
    return ok ? tiling.window.entries.in(context.window)[round.rail_rank(node)] : 0;
  };

  round.begin_swap(kBack);
  for (const int node : grid::by_wave(tiling.nodes)) {
    const int64_t rows = int64_t{entries_of(node)} * (tiling.invariant ? tiling.depth : 1);
    round.write_header(kBack, node, {}, entries_of(node), rows * pieces.row_bytes);
  }
  if (tiling.invariant) return;

  const int per_frame = tiling.round_tokens * pieces.per_row;
  for (const int item : grid::by_wave(tiling.nodes * per_frame)) {
    const int node = item / per_frame;
    const int number = item % per_frame / pieces.per_row;
    if (number >= entries_of(node)) continue;
    const int source = round.rail_rank(node);
    const Route route =
        round.route_by_lane(round.entry_of(round.body_from(kOutward, source), number));
    const wave::Mask with_rows = routes_with_rows(tiling, route);
    const bool by_rank = tiling.form != Form::kByExpert;
    const float weight = by_rank && round.header_from(kOutward, source).weighted != 0
                             ? weight_of_rank(route.weight, route.rank, tiling.topk)
                             : route.weight;
    const int piece = item % pieces.per_row;
    const int64_t landed = int64_t{number} * tiling.depth + lanes_below(with_rows, wave::lane());
    const Rows<std::byte> sums{round.body_for(kBack, node), pieces.row_bytes};
    sum_piece<T, kRowsInFlight>(
        with_rows, {landing_of(round, tiling, source)[landed] + pieces.offset(piece), weight},
        sums[number] + pieces.offset(piece), pieces.bytes(piece), pieces.row_bytes);
  }
}

// A block reads the headers of the way back. Returns whether the rank is healthy.
__device__ bool read_returns(const Round& round, const Tiling& tiling) {
  if (!round.end_swap(kBack)) return false;
  bool ok = load_relaxed(&round.call().control().poisoned) == 0;
  for (const int node : block::by_thread(tiling.nodes)) {
    const FrameHeader& header = round.header_from(kBack, round.rail_rank(node));
    ok = ok && !round.distrusts(kBack, round.rail_rank(node));
    if (!ok || header.missing == 0 || block::index() != 0) continue;
    const MissingRow row = MissingRow::of(header.missing);
    faults::warn(round.call(), FaultKind::kBadSlot, round.for_link(row.owner), row.token, row.index,
                 0);
  }
  return block::all(ok);
}

template <class T>
TILEMOE_KERNEL(kExchangeThreads)
void sum_at_origin(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Round round(tiling, context, kBack);
  if (!read_returns(round, tiling)) return;

  // If y is x, later rounds still read it, so all sums but the last round's wait in the workspace.
  const Pieces& pieces = tiling.sum_pieces;
  const Rows<std::byte> y = rows_of(t.y, sizeof(T));
  const bool in_place = !tiling.dense_x && tiling.rounds > 1 && t.y.data == t.x.data;
  const Rows<std::byte> waiting{in_place ? tiling.sums.in(context.workspace) : nullptr,
                                pieces.row_bytes};
  const bool waits = in_place && !round.is_last();
  const uint64_t alignment = y.alignment() | pieces.row_bytes;

  const OwnRoutes routes(t, tiling);
  for (const int item : grid::by_wave(round.tokens() * pieces.per_row)) {
    const int token = round.first_token() + item / pieces.per_row;
    const int offset = pieces.offset(item % pieces.per_row);
    const int node = round.node_of(routes.owner_by_lane(token));
    const int earlier = lanes_below(wave::match(node), wave::lane());
    Addend addend{nullptr, 1};
    if (node >= 0) {
      const int64_t place =
          tiling.places.in(context.window)[item / pieces.per_row * tiling.topk + wave::lane()];
      const int64_t row = tiling.invariant ? place * tiling.depth + earlier : place;
      addend = {round.body_from(kBack, round.rail_rank(node)) + row * pieces.row_bytes + offset,
                tiling.invariant ? routes.weight(token, wave::lane()) : 1};
    }
    sum_piece<T, kRowsInFlight>(wave::ballot(node >= 0 && (tiling.invariant || earlier == 0)),
                                addend, (waits ? waiting[token] : y[token]) + offset,
                                pieces.bytes(item % pieces.per_row), alignment);
  }
  if (!in_place || waits) return;
  for (const int token : grid::by_wave(least(round.first_token(), tiling.tokens)))
    copy_bytes(waiting[token], y[token], pieces.row_bytes, alignment);
}

template <class T>
RegisterKernels register_combine(Key key) {
  return {kKernels,
          {{key, kernel_entry<return_rows<T>>(), kReturnRows},
           {key, kernel_entry<sum_on_node<T>>(), kSumOnNode},
           {key, kernel_entry<sum_at_origin<T>>(), kSumAtOrigin}}};
}

const RegisterKernels kCombineKernels[]{register_combine<Half>(kFloat16),
                                        register_combine<BFloat16>(kBFloat16),
                                        register_combine<float>(kFloat32)};

}  // namespace
}  // namespace tilemoe::internode
