#pragma once

#include "op_kernel/platform/platform.h"

namespace tilemoe {

// One entry of a handle's token_slots: the rank that a route goes to, and how many earlier tokens
// go there. In the low-latency layout by expert, `rank` is the expert and `index` counts routes.
struct Slot {
  int32_t rank = -1;
  int32_t index = -1;

  __device__ static Slot at(const int32_t* token_slots, int64_t route) {
    return {token_slots[route * 2], token_slots[route * 2 + 1]};
  }

  __device__ void store(int32_t* token_slots, int64_t route) const {
    token_slots[route * 2] = rank;
    token_slots[route * 2 + 1] = index;
  }

  // Lane k gets route k of the token; further lanes get no route.
  __device__ static Slot by_lane(const int32_t* token_slots, int token, int topk) {
    return wave::lane() < topk ? at(token_slots, int64_t{token} * topk + wave::lane()) : Slot{};
  }
};

}  // namespace tilemoe
