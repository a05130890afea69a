// The origin's frames, but for their rows. A block makes one node's, and so needs no other block.
#include "op_kernel/exchange/internode/origin.h"
#include "op_kernel/exchange/internode/round.h"
#include "op_kernel/kernel_table.h"

namespace tilemoe::internode {
namespace {

class LayOut {
 public:
  __device__ LayOut(const Tensors& tensors, const Tiling& tiling, const Context& context)
      : t_(tensors), tiling_(tiling), round_(tiling, context), routes_(tensors, tiling) {}

  __device__ void process() const {
    round_.begin_swap(kOutward);
    if (round_.is_first()) drop_bad_routes();
    for (const int node : Stride<int>{block::index(), tiling_.nodes, block::count()}) {
      if (round_.is_first()) write_counts(node);
      block::sync();
      const int entries = Round::prefix_sums(
          round_.tokens(), [&](int i) { return goes_to(node, round_.first_token() + i) ? 1 : 0; },
          [&](int i, int entry) { write_entry(node, round_.first_token() + i, entry); });
      if (wave::index() != 0) continue;
      const Identity identity(tiling_.link, t_.layer_id, t_.dispatch_id, t_.dispatch_id_out);
      round_.write_header(kOutward, node, identity, entries,
                          tiling_.table_bytes + entries * tiling_.entry.bytes);
      if (round_.is_first() && node == 0 && wave::lane() == 0)
        identity.name_call(round_.call().epoch);
    }
  }

 private:
  __device__ int topk() const { return tiling_.topk; }
  __device__ bool by_expert() const { return tiling_.form == Form::kByExpert; }
  __device__ int32_t* table_for(int node) const {
    return reinterpret_cast<int32_t*>(round_.body_for(kOutward, node));
  }

  __device__ void drop_bad_routes() const {
    const CallState& call = round_.call();
    for (const int route : grid::by_thread(tiling_.tokens * topk())) {
      const int token = route / topk();
      const int k = route % topk();
      if (const int64_t id = routes_.id(token, k); id < -1 || id >= tiling_.experts)
        faults::warn(call, FaultKind::kBadId, tiling_.link.rank, token, id, tiling_.experts);
      if (routes_.owner(token, k) >= 0) continue;
      if (tiling_.lays_out) {
        Slot{}.store(t_.token_slots, route);
      } else if (const Slot slot = routes_.slot(token, k); slot.rank != -1) {
        faults::warn(call, FaultKind::kBadSlot, round_.for_link(routes_.named_rank(slot)), token,
                     slot.index, 0);
      }
    }
  }

  // By expert, a frame's table counts the routes to its node's experts. Otherwise every frame has
  // the origin's whole row of rank_counts.
  __device__ void write_counts(int node) const {
    if (!tiling_.lays_out) {
      for (const int rank : block::by_thread(tiling_.form == Form::kRows ? tiling_.rank_size : 0))
        table_for(node)[rank] = t_.rank_counts[tiling_.rank * tiling_.rank_size + rank];
      return;
    }
    const int targets = round_.node_size() * (by_expert() ? tiling_.local_experts : 1);
    for (const int i : block::by_wave(targets)) {
      const int target = node * targets + i;
      const int32_t count = write_slots(target);
      if (by_expert() && wave::lane() == 0) table_for(node)[i] = count;
      for (const int reader : wave::by_lane(by_expert() ? 0 : tiling_.nodes))
        table_for(reader)[target] = count;
    }
  }

  // A wave numbers the routes to one expert, or the tokens that go to one rank, and counts them.
  __device__ int32_t write_slots(int target) const {
    const int first_expert = by_expert() ? target : target * tiling_.local_experts;
    const int end_expert = first_expert + (by_expert() ? 1 : tiling_.local_experts);
    int32_t count = 0;
    for (const int first : Stride<int>{0, tiling_.tokens, wave::kSize}) {
      const int token = first + wave::lane();
      uint32_t hits = 0;
      for (const int k : one_by_one(token < tiling_.tokens ? topk() : 0)) {
        const int expert = routes_.expert(token, k);
        if (expert >= first_expert && expert < end_expert) hits |= 1U << k;
      }
      if (!wave::any(hits != 0)) continue;
      const int32_t mine = by_expert() ? count_bits(hits) : least(count_bits(hits), 1);
      const int32_t through = wave::inclusive_sum(mine);
      for (int32_t index = count + through - mine; hits != 0; hits &= hits - 1) {
        Slot{target, index}.store(t_.token_slots, int64_t{token} * topk() + lowest_bit(hits));
        if (by_expert()) ++index;
      }
      count += wave::broadcast(through, wave::kSize - 1);
    }
    return count;
  }

  __device__ bool goes_to(int node, int token) const {
    bool goes = false;
    for (const int k : one_by_one(topk())) goes |= round_.node_of(routes_.owner(token, k)) == node;
    return goes;
  }

  // It reads only the slots of the routes to `node`, which this block wrote if any did.
  __device__ void write_entry(int node, int token, int place) const {
    if (!goes_to(node, token)) return;
    std::byte* entry = round_.entry_of(round_.body_for(kOutward, node), place);
    int32_t* places = round_.call().own(tiling_.places) + (token - round_.first_token()) * topk();
    *tiling_.entry.token.in(entry) = token;
    for (const int k : one_by_one(topk())) {
      const int owner = routes_.owner(token, k);
      const bool there = round_.node_of(owner) == node;
      tiling_.entry.routes.in(entry)[k] = {
          static_cast<int16_t>(there ? owner : -1), static_cast<int16_t>(routes_.expert(token, k)),
          there ? routes_.slot(token, k).index : -1, routes_.weight(token, k)};
      if (there) places[k] = place;
    }
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const Round round_;
  const OwnRoutes routes_;
};

TILEMOE_KERNEL(kExchangeThreads)
void lay_out(TILEMOE_IN Tensors tensors, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  LayOut(tensors, tiling, context).process();
}

const RegisterKernels kLayOutKernels(kKernels, {{kAnyDType, kernel_entry<lay_out>(), kLayOut}});

}  // namespace
}  // namespace tilemoe::internode
