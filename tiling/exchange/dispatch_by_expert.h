#pragma once

#include <cstdint>

#include "generated/dispatch_by_expert.h"
#include "tiling/exchange/convert_dispatch_output.h"
#include "tiling/exchange/dispatch.h"

namespace tilemoe::ops::dispatch_by_expert {

// The dispatch and the regrouping run one after the other, and alias the same shared memory.
struct Tiling {
  dispatch::Tiling by_rank;
  convert_dispatch_output::Tiling regrouping;  // Sized for a full window; the kernel narrows it.
  int32_t hidden;
};

}  // namespace tilemoe::ops::dispatch_by_expert
