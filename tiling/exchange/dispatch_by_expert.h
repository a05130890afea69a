#pragma once

#include <cstdint>

#include "generated/dispatch_by_expert.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::dispatch_by_expert {

// Of the launch between the halves, which reports routes that will not fit.
struct Tiling {
  LinkTiling link;
  int32_t local_experts;
  int32_t capacity;
  bool padded;
};

}  // namespace tilemoe::ops::dispatch_by_expert
