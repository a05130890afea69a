#pragma once

#include "op_kernel/platform/platform.h"
#include "tiling/dtype.h"

namespace tilemoe {

// An element of an array whose float dtype is known only at run time.
__device__ inline float element(const void* array, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::kFloat16 ? to_float(Half{bits}) : to_float(BFloat16{bits});
}

}  // namespace tilemoe
