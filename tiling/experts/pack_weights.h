// pack_weights and unpack_weights. A team of lanes converts a pair of rows, which share their words
// of codes and their bytes of zero points. Each lane takes every kTeam-th record.
#pragma once

#include <cstdint>

#include "tiling/divisor.h"
#include "tiling/dtype.h"
#include "tiling/gemm/packed.h"

namespace tilemoe::pack {

inline constexpr int32_t kTeam = 4;
inline constexpr int32_t kThreads = 256;

struct Tiling {
  gemm::Packing packing;
  int64_t rows;  // Of all experts.
  int32_t k;
  int32_t groups;         // In a row.
  Divisor group_columns;  // By channel, more than a row has.
  DType scale_dtype;      // Outside the packed tensor.
};

}  // namespace tilemoe::pack
