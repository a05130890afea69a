#pragma once

#include <cstdint>

#include "generated/dispatch_by_expert.h"
#include "tiling/exchange/convert_dispatch_output.h"
#include "tiling/exchange/dispatch.h"

namespace tilemoe::ops::dispatch_by_expert {

// The two halves have all of shared memory in turn.
struct Tiling {
  dispatch::Tiling by_rank;
  convert_dispatch_output::Tiling regrouping;  // For a full window.
  int32_t hidden;
};

}  // namespace tilemoe::ops::dispatch_by_expert
