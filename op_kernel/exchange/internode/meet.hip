// One block meets the node's other ranks, checks the frames of all R ranks, and finds from their
// counts where each source's rows lie on this rank.
#include "op_kernel/exchange/internode/round.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::internode {
namespace {

class Meet {
 public:
  __device__ Meet(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors), tiling_(tiling), round_(tiling, context), link_(tiling.link, context) {}

  __device__ void process() const {
    for (const int node : block::by_thread(tiling_.nodes))
      link_.own(tiling_.window.missing)[node] = 0;
    bool ok = round_.end_swap(kOutward);
    if (ok) link_.post_headers({tiling_.link, t_.layer_id, t_.dispatch_id, nullptr});
    ok = ok && link_.receive_headers() && read_headers();
    if (!round_.is_first() || tiling_.form == Form::kNoRows) return;
    if (ok) ok = read_counts();
    const bool writes_counts = tiling_.form == Form::kRows && tiling_.lays_out;
    for (const int i : block::by_thread(writes_counts && !ok ? ranks() * ranks() : 0))
      t_.rank_counts[i] = 0;
    for (const int local : block::by_thread(writes_counts ? tiling_.local_experts : 0))
      t_.expert_counts[local] = 0;
  }

 private:
  __device__ int ranks() const { return tiling_.rank_size; }
  __device__ const int32_t* table_of(int source) const {
    return reinterpret_cast<const int32_t*>(round_.body_from(kOutward, source));
  }

  // The causes come before what follows from them: a fault, then the token bound, by which a layer
  // chooses its op, then the shapes, and then the rest of the identity.
  __device__ bool read_headers() const {
    bool ok = true;
    for (const int source : block::by_thread(ranks())) {
      const FrameHeader& header = round_.header_from(kOutward, source);
      ok = ok && !round_.distrusts(kOutward, source);
      link_.own(tiling_.window.entries)[source] =
          greatest(least(header.entries, tiling_.round_tokens), 0);
    }
    if (!block::all(ok) || !block::all(wave::index() != 0 || all_state_alike(kFieldBound)))
      return false;
    for (const int source : block::by_thread(ranks()))
      ok = ok && !round_.disputes(kOutward, source);
    if (!block::all(ok)) return false;
    for (const int field : Stride<int>{kFieldLayer, wave::index() == 0 ? kFieldCount : 0, 1})
      ok = ok && all_state_alike(field);
    return block::all(ok);
  }

  // A wave compares a field of all ranks' identities, as Link does those of a node.
  __device__ bool all_state_alike(int field) const {
    Agreement agreement;
    for (const int first : Stride<int>{0, ranks(), wave::kSize}) {
      const int source = least(first + wave::lane(), ranks() - 1);
      const int32_t theirs = round_.header_from(kOutward, source).terms[field];
      const bool dissents = agreement.dissents(first, theirs);
      const FaultCause cause{dissents ? FaultKind::kSignature : FaultKind::kNone, field, theirs,
                             agreement.value};
      if (!link_.accepts(round_.for_link(source), cause, round_.for_link(agreement.rank)))
        return false;
    }
    return true;
  }

  __device__ bool read_counts() const {
    if (tiling_.form != Form::kRows && tiling_.combines) return check_recv_counts();
    if (tiling_.form == Form::kRows && !read_rank_counts()) return false;

    // A run is one source's rows here, or by expert its routes to one local expert.
    const bool by_expert = tiling_.form == Form::kByExpert;
    const int runs = ranks() * (by_expert ? tiling_.local_experts : 1);
    const int first = by_expert ? tiling_.link.rank * tiling_.local_experts : tiling_.rank;
    int32_t* starts = link_.own(tiling_.window.starts);
    const int32_t rows = Round::prefix_sums(
        runs, [&](int run) { return table_of(run % ranks())[first + run / ranks()]; },
        [&](int run, int32_t start) { starts[run] = start; });
    const bool enough = !tiling_.combines || rows <= tiling_.rows;
    if (block::thread() == 0) {
      starts[runs] = rows;
      if (!enough) faults::poison(link_, FaultKind::kFewRows, link_.rank(), 0, rows, tiling_.rows);
    }
    return enough;
  }

  // Writes rank_counts, or holds the handle's to what each rank has in its own.
  __device__ bool read_rank_counts() const {
    bool ok = true;
    for (const int i : block::by_thread(ranks() * ranks())) {
      const int source = round_.for_link(i / ranks());
      const int to = i % ranks();
      const int32_t count = table_of(i / ranks())[to];
      if (count < 0 || count > tiling_.max_tokens) {
        faults::poison(link_, FaultKind::kCount, source, to, count, tiling_.max_tokens);
        ok = false;
      } else if (tiling_.lays_out) {
        t_.rank_counts[i] = count;
      } else if (count != t_.rank_counts[i]) {
        faults::poison(link_, FaultKind::kHandle, source, to, count, t_.rank_counts[i]);
        ok = false;
      }
    }
    return block::all(ok);
  }

  __device__ bool check_recv_counts() const {
    bool ok = true;
    for (const int source : block::by_thread(ranks())) {
      const int32_t count = t_.recv_rows[source];
      if (count >= 0 && count <= tiling_.max_tokens) continue;
      faults::poison(link_, FaultKind::kBadRow, round_.for_link(source), 0, count,
                     tiling_.max_tokens + 1);
      ok = false;
    }
    return block::all(ok);
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const Round round_;
  const Link link_;
};

TILEMOE_KERNEL(kExchangeThreads)
void meet(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  Meet(tensors, tiling, context).process();
}

TILEMOE_KERNEL(kExchangeThreads)
void end_deferred(TILEMOE_IN Tensors /*tensors*/, TILEMOE_IN Tiling /*tiling*/,
                  TILEMOE_IN Context context) {
  if (block::thread() == 0)
    store_relaxed(&context.status->swap_ended, load_relaxed(&context.status->swap_begun));
}

const RegisterKernels kMeetKernels(kKernels,
                                   {
                                       {kAnyDType, kernel_entry<meet>(), kMeet},
                                       {kAnyDType, kernel_entry<end_deferred>(), kEndDeferred},
                                   });

}  // namespace
}  // namespace tilemoe::internode
