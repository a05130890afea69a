// Laying tokens out by rank, for dispatch_layout and for dispatch.
//
// A block takes a chunk of kChunkTokens tokens at a time, and sets a bit for each token and rank
// that it goes to. A token's slot on a rank is the count from earlier chunks plus the popcount of
// the bits below its own, so it does not depend on the order of the atomics.
#pragma once

#include "op_kernel/exchange/slot.h"
#include "op_kernel/platform/loops.h"
#include "tiling/exchange/dispatch_layout.h"

namespace tilemoe::ops::dispatch_layout {

class Layout {
 public:
  // `is_token_in_rank` may be null.
  __device__ Layout(const Tiling& tiling, Strided<const void> ids, int32_t* token_slots,
                    bool* is_token_in_rank)
      : tiling_(tiling),
        ids_{ids, tiling.wide_ids},
        slots_(token_slots),
        is_token_in_rank_(is_token_in_rank),
        share_(tiling.tokens.of(block::index())),
        counts_(block::shared(tiling.shared_counts)),
        members_(block::shared(tiling.shared_members)) {}

  __device__ int columns() const { return tiling_.rank_size + tiling_.experts; }

  // Lays out the block's share as if no token came before it. Returns its R + E counts, in shared
  // memory, after a barrier.
  __device__ int32_t* count() const {
    for (const int i : block::by_thread(columns())) counts_[i] = 0;
    int first = share_.begin;
    do {
      const int tokens = least(share_.end - first, int{kChunkTokens});
      for (const int rank : block::by_thread(ranks())) members_[rank] = {};
      block::sync();
      mark(first, tokens);
      block::sync();
      for (const int rank : block::by_thread(ranks())) tally(members_[rank], counts_[rank]);
      block::sync();
      assign(first, tokens);
      block::sync();
      first += kChunkTokens;
    } while (first < share_.end);
    return counts_;
  }

  // With several blocks: lays out the block's share, and saves its counts in the workspace. total()
  // and rebase() may run once all blocks have done so.
  __device__ void count_into(std::byte* workspace) const {
    const int32_t* counts = count();
    int32_t* saved = tiling_.block_counts.in(workspace) + block::index() * columns();
    for (const int i : block::by_thread(columns())) saved[i] = counts[i];
  }

  // One of the R + E counts, summed over the first `blocks` blocks.
  __device__ int32_t total(std::byte* workspace, int column, int blocks) const {
    const int32_t* saved = tiling_.block_counts.in(workspace) + column;
    int32_t sum = 0;
    load_ahead<8>(
        one_by_one(blocks), [&](int block) { return saved[block * columns()]; },
        [&](int /*block*/, int32_t count) { sum += count; });
    return sum;
  }

  // Moves the block's slots past those of earlier blocks.
  __device__ void rebase(std::byte* workspace) const {
    for (const int rank : block::by_thread(ranks()))
      counts_[rank] = total(workspace, rank, block::index());
    block::sync();
    int32_t* slots = slots_ + int64_t{share_.begin} * tiling_.topk * 2;
    load_ahead<kDepth>(
        block::by_thread((share_.end - share_.begin) * tiling_.topk),
        [&](int route) { return Slot::at(slots, route); },
        [&](int route, Slot slot) {
          if (slot.rank >= 0) slots[int64_t{route} * 2 + 1] = slot.index + counts_[slot.rank];
        });
  }

 private:
  static constexpr int kDepth = 4;

  __device__ int ranks() const { return tiling_.rank_size; }

  // Calls `visit(route, token, expert)` for a chunk's routes, numbering routes and tokens from the
  // chunk's start. The expert is -1 if unrouted.
  template <class Visit>
  __device__ void for_each_route(int first, int tokens, Visit visit) const {
    const auto token_of = [&](int route) { return tiling_.by_topk.into(route); };
    load_ahead<kDepth>(
        block::by_thread(tokens * tiling_.topk),
        [&](int route) {
          return ids_(first + token_of(route), route - token_of(route) * tiling_.topk);
        },
        [&](int route, int64_t id) {
          visit(route, token_of(route),
                id >= 0 && id < tiling_.experts ? static_cast<int>(id) : -1);
        });
  }

  __device__ void mark(int first, int tokens) const {
    for_each_route(first, tokens, [&](int /*route*/, uint32_t token, int expert) {
      if (expert < 0) return;
      atomic::add(&counts_[ranks() + expert], 1);
      atomic::bit_or(&members_[tiling_.by_experts_per_rank.into(expert)].bits[token / 32],
                     1U << token % 32);
    });
  }

  __device__ static void tally(Members& members, int32_t& count) {
    int sum = 0;
    TILEMOE_UNROLL
    for (int word = 0; word < kChunkWords; ++word) {
      members.before_word[word] = static_cast<uint8_t>(sum);
      sum += count_bits(members.bits[word]);
    }
    members.before_chunk = count;
    count += sum;
  }

  __device__ void assign(int first, int tokens) const {
    int32_t* slots = slots_ + int64_t{first} * tiling_.topk * 2;
    for_each_route(first, tokens, [&](int route, uint32_t token, int expert) {
      Slot slot;
      if (expert >= 0) {
        slot.rank = tiling_.by_experts_per_rank.into(expert);
        const Members& members = members_[slot.rank];
        slot.index = members.before_chunk + members.before_word[token / 32] +
                     count_bits(members.bits[token / 32] & ((1U << token % 32) - 1));
      }
      slots[route * 2] = slot.rank;
      slots[route * 2 + 1] = slot.index;
    });
    if (is_token_in_rank_ == nullptr) return;
    for (const int i : block::by_thread(tokens * ranks())) {
      const int token = i / ranks();
      is_token_in_rank_[int64_t{first} * ranks() + i] =
          (members_[i % ranks()].bits[token / 32] >> token % 32 & 1) != 0;
    }
  }

  const Tiling& tiling_;
  const Ids ids_;
  int32_t* slots_;
  bool* is_token_in_rank_;
  const Range share_;
  int32_t* counts_;
  Members* members_;
};

}  // namespace tilemoe::ops::dispatch_layout
