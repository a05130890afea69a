// Where the routes of a rank's own tokens lead, by their ids or by a handle.
#pragma once

#include "op_kernel/exchange/slot.h"
#include "tiling/exchange/internode/crossing.h"

namespace tilemoe::internode {

class OwnRoutes {
 public:
  __device__ OwnRoutes(const Tensors& tensors, const Tiling& tiling)
      : t_(tensors), tiling_(tiling) {}

  __device__ int64_t id(int token, int k) const {
    return tiling_.has_ids ? Ids{t_.topk_ids, tiling_.wide_ids}(token, k) : -1;
  }

  // -1 if the id names no expert.
  __device__ int expert(int token, int k) const {
    const int64_t named = id(token, k);
    return named >= 0 && named < tiling_.experts ? static_cast<int>(named) : -1;
  }

  __device__ Slot slot(int token, int k) const {
    return Slot::at(t_.token_slots, int64_t{token} * tiling_.topk + k);
  }

  // The rank that a slot names, or what it has in place of one.
  __device__ int named_rank(Slot slot) const {
    const bool is_expert = slot.rank >= 0 && slot.rank < tiling_.rank_size * tiling_.local_experts;
    return tiling_.form == Form::kByExpert && is_expert ? slot.rank / tiling_.local_experts
                                                        : slot.rank;
  }

  // The rank that the route goes to. It is -1 if unrouted, or if the handle does not cover it.
  __device__ int owner(int token, int k) const {
    if (tiling_.lays_out) {
      const int chosen = expert(token, k);
      return chosen < 0 ? -1 : chosen / tiling_.local_experts;
    }
    const Slot given = slot(token, k);
    const int rank = named_rank(given);
    if (rank < 0 || rank >= tiling_.rank_size || given.index < 0) return -1;
    if (tiling_.form != Form::kRows) return rank;
    return given.index < t_.rank_counts[tiling_.rank * tiling_.rank_size + rank] ? rank : -1;
  }

  __device__ int owner_by_lane(int token) const {
    return wave::lane() < tiling_.topk ? owner(token, wave::lane()) : -1;
  }

  __device__ float weight(int token, int k) const {
    return tiling_.has_weights ? t_.topk_weights(token, k) : 1.0F;
  }

 private:
  const Tensors& t_;
  const Tiling& tiling_;
};

// The lanes that are the first to hold their value, of those whose value is not negative.
__device__ inline wave::Mask first_of_each(int value) {
  const bool leads = wave::first(wave::match(value)) == wave::lane();
  return wave::ballot(leads && value >= 0);
}

__device__ inline int lanes_below(wave::Mask lanes, int lane) {
  return count_bits(lanes & ((wave::Mask{1} << lane) - 1));
}

}  // namespace tilemoe::internode
