// What arrives beside the rows, in both dispatches by rank: ids, weights, scales and origins.
#pragma once

#include "op_kernel/exchange/faults.h"

namespace tilemoe {

__device__ inline void store_id(void* ids, bool wide, int64_t at, int32_t id) {
  if (wide) {
    static_cast<int64_t*>(ids)[at] = id;
  } else {
    static_cast<int32_t*>(ids)[at] = id;
  }
}

// The 32-bit words that one row has in each side tensor.
struct SideWords {
  int ids;
  int weights;
  int scales;
};

// Calls `visit(output, buffer, words a row)` for each side tensor that has to be copied out of the
// window.
template <class Tensors, class Window, class Visit>
__device__ void for_each_side_copy(const CallState& call, const Tensors& t, const Window& window,
                                   SideWords row, Visit visit) {
  const auto consider = [&](void* output, auto buffer, int words) {
    const void* arrived = call.own(buffer);
    if (output != nullptr && output != arrived)
      visit(static_cast<uint32_t*>(output), static_cast<const uint32_t*>(arrived), words);
  };
  consider(t.recv_topk_ids, window.recv_topk_ids, row.ids);
  consider(t.recv_topk_weights, window.recv_topk_weights, row.weights);
  consider(t.recv_scales, window.recv_scales, row.scales);
  consider(t.recv_src, window.recv_src, 1);
}

}  // namespace tilemoe
