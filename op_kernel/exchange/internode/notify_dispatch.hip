// notify_dispatch between nodes. A frame has no entries, and its table is the origin's R row counts
// followed by the slices of send_data for the node's ranks.
#include "op_kernel/exchange/internode/round.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/vectors.h"

namespace tilemoe::internode {
namespace {

using ops::notify_dispatch::kTooMany;
using ops::notify_dispatch::kTriple;

// send_data as 16-bit halves, which serves each of its dtypes.
__device__ int halves_of_slice(const Tiling& tiling) {
  const bool narrow = tiling.dtype == DType::kFloat16 || tiling.dtype == DType::kBFloat16;
  return tiling.slice * (narrow ? 1 : 2);
}

__device__ uint16_t* slices_in(std::byte* body, const Tiling& tiling) {
  return reinterpret_cast<uint16_t*>(body + round_up(tiling.rank_size * int{sizeof(int32_t)}, 16));
}

__device__ void store_count(DType dtype, void* counts, int at, int32_t value) {
  if (dtype == DType::kInt32) {
    static_cast<int32_t*>(counts)[at] = value;
    return;
  }
  with_float_type(dtype, [&](auto type) {
    using Count = decltype(type);
    static_cast<Count*>(counts)[at] = from_float<Count>(static_cast<float>(value));
  });
}

// A wave overwrites send_data with the experts' triples. Counts and offsets saturate at kTooMany.
__device__ void write_triples(const Tensors& t, const Tiling& tiling, const CallState& call) {
  const int padded = tiling.slice / kTriple * tiling.rank_size;
  uint64_t before = 0;
  for (const int first : Stride<int>{0, padded, wave::kSize}) {
    const int expert = first + wave::lane();
    const uint32_t count =
        expert < tiling.experts ? least<uint32_t>(t.token_per_expert[expert], kTooMany) : 0;
    const uint64_t through = before + wave::inclusive_sum(uint64_t{count});
    const auto offset = static_cast<uint32_t>(least<uint64_t>(through - count, kTooMany));
    before = wave::broadcast(through, wave::kSize - 1);
    if (expert >= padded) continue;

    const bool holds_count = tiling.exact_range.holds(count);
    const bool holds_offset = tiling.exact_range.holds(offset);
    const auto store = [&](int i, int32_t value) {
      store_count(tiling.dtype, t.send_data, expert * kTriple + i, value);
    };
    store(0, holds_count ? static_cast<int32_t>(count) : -1);
    store(1, holds_offset ? static_cast<int32_t>(offset) : -1);
    store(2, tiling.tokens);
    if (expert < tiling.experts) t.send_data_offset[expert] = static_cast<int32_t>(offset);
    if (!holds_count || !holds_offset)
      faults::warn(call, FaultKind::kInexact, tiling.link.rank, expert, 0,
                   static_cast<int>(tiling.dtype));
  }
}

TILEMOE_KERNEL(kExchangeThreads)
void pack_counts(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Round round(tiling, context);
  round.begin_swap(kOutward);
  if (t.token_per_expert != nullptr && wave::index() == 0) write_triples(t, tiling, round.call());
  block::sync();
  const int halves = halves_of_slice(tiling) * round.node_size();
  for (const int node : one_by_one(tiling.nodes)) {
    std::byte* body = round.body_for(kOutward, node);
    for (const int rank : block::by_thread(t.tokens_per_rank != nullptr ? tiling.rank_size : 0))
      reinterpret_cast<int32_t*>(body)[rank] = t.tokens_per_rank[rank];
    for (const int i : block::by_thread(halves))
      slices_in(body, tiling)[i] = static_cast<const uint16_t*>(t.send_data)[node * halves + i];
    if (wave::index() == 0) round.write_header(kOutward, node, {}, 0, tiling.table_bytes);
  }
}

// A wave copies out one source's slice and row counts, or zeros after a fault.
__device__ void take_counts(const Tensors& t, const Tiling& tiling, const Round& round, int source,
                            bool ok) {
  std::byte* body = round.body_from(kOutward, source);
  for (const int rank : wave::by_lane(t.rank_counts != nullptr ? tiling.rank_size : 0))
    t.rank_counts[source * tiling.rank_size + rank] =
        ok ? reinterpret_cast<int32_t*>(body)[rank] : 0;

  const int halves = halves_of_slice(tiling);
  for (const int i : wave::by_lane(halves)) {
    const uint16_t half = ok ? slices_in(body, tiling)[tiling.link.rank * halves + i] : 0;
    static_cast<uint16_t*>(t.recv_x)[source * halves + i] = half;
    // What did not fit was sent as -1, and an element's last half has its sign.
    const int each = halves / tiling.slice;
    if (t.token_per_expert == nullptr || (i + 1) % each != 0 || half < 0x8000) continue;
    faults::warn(round.call(), FaultKind::kInexact, round.for_link(source),
                 (tiling.rank * tiling.slice + i / each) / kTriple, 0,
                 static_cast<int>(tiling.dtype));
  }
}

TILEMOE_KERNEL(kExchangeThreads)
void fetch_counts(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Round round(tiling, context);
  const Link link(tiling.link, context);
  const bool ok = block::all(!link.poisoned());
  for (const int source : grid::by_wave(tiling.rank_size))
    take_counts(t, tiling, round, source, ok);
  if (!ok) return;
  link.signal_done();
  if (block::index() != 0 || link.await_done()) link.advance();
}

const RegisterKernels kCountKernels(kKernels,
                                    {
                                        {kAnyDType, kernel_entry<pack_counts>(), kPackCounts},
                                        {kAnyDType, kernel_entry<fetch_counts>(), kFetchCounts},
                                    });

}  // namespace
}  // namespace tilemoe::internode
