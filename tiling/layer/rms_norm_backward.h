#pragma once

#include <cstdint>

#include "generated/rms_norm_backward.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::rms_norm_backward {

// The scale's gradient is summed over each share of the rows, and then over the shares.
enum Stage : int32_t { kRows, kShares, kTotal };

struct Tiling {
  Shares rows;
  int32_t columns;
  float epsilon;
  float factor;
  DType scale;

  Region<float> inverse_rms;  // [rows]
  Region<float> sums;         // [shares, columns]
};

}  // namespace tilemoe::ops::rms_norm_backward
