#pragma once

#include <cstdint>

#include "generated/moe_gate_dispatch_backward.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::moe_gate_dispatch_backward {

enum Stage : int32_t { kSearch, kTokens, kLogits };

// The waves that look for the route in row 0. A lane of a later wave reads the finding of each.
inline constexpr int32_t kSearchers = 32;

struct Tiling {
  streaming::SumTiling sum;
  int64_t rows;  // Of grad_y.
  int32_t experts;
  bool padded;

  Region<uint64_t> claims;  // [kSearchers]
};

}  // namespace tilemoe::ops::moe_gate_dispatch_backward
