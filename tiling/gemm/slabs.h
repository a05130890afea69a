// How y, which has a row for each route, is kept from going to memory and back to be summed.
//
// In the usual order no token is complete until the last expert is. A second GEMM that goes by
// slabs takes every row tile for one tile of columns, and then for the next. It leaves some cores
// to the sum's launch, which follows a slab behind, reads it from L2, and discards it. The price is
// that each slab reads h again. op_kernel/experts/sm90/sum_slabs.hip has the protocol.
#pragma once

#include <cstdint>

#include "tiling/gemm/heuristics.h"

namespace tilemoe::gemm {

struct Slabs {
  int32_t count = 0;      // 0 for the usual order.
  int32_t sum_cores = 0;  // Those that the GEMM leaves to the sum.

  constexpr explicit operator bool() const { return count > 0; }
};

Slabs slabs_for(const Config& config, const Workload& workload, const Platform& platform);

// The bytes that they save from going to memory or back, beside a key that has none.
int64_t bytes_saved_by_slabs(const Config& config, const Workload& workload,
                             const Platform& platform);

// Whether a sum that follows the whole GEMM should discard y.
bool gains_from_discards(const Workload& workload, const Platform& platform);

}  // namespace tilemoe::gemm
