#pragma once

#include "op_kernel/platform/platform.h"

namespace tilemoe {

// A tensor's valid rows: `*total`, which only the device knows, or all `rows` if that is null.
template <class Index>
__device__ inline Index rows_in_use(const int32_t* total, Index rows) {
  if (total == nullptr) return rows;
  return *total < 0 ? 0 : least<Index>(*total, rows);
}

}  // namespace tilemoe
