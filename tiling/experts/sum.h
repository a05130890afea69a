// The launch that sums each token's rows of a GEMM's D.
#pragma once

#include <cstdint>

#include "tiling/experts/launches.h"
#include "tiling/plan.h"

namespace tilemoe::experts {

struct SumHints {
  bool sparse = false;    // Whether most routes are expected to have no row.
  bool discards = false;  // Whether the rows had better be discarded from L2 once they are read.
};

// Adds the launch that sums each token's rows of `columns`, and fills in how they are cut.
void add_sum(SumTiling tiling, int32_t columns, Plan& plan, SumHints hints = {});

// The same beside a GEMM that goes by the schedule's slabs. It takes no identity experts.
void add_sum_of_slabs(const SumTiling& tiling, int32_t columns, Plan& plan);

}  // namespace tilemoe::experts
