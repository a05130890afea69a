#pragma once

#include <cstdint>

#include "generated/rms_norm.h"

namespace tilemoe::ops::rms_norm {

inline constexpr int32_t kThreads = 256;

struct Tiling {
  int32_t rows;
  int32_t columns;
  float epsilon;
  float factor;
  DType scale;
  Region<float> shared_sums;  // One for each wave.
};

}  // namespace tilemoe::ops::rms_norm
