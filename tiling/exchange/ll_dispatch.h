#pragma once

#include <cstdint>

#include "generated/ll_dispatch.h"
#include "tiling/divisor.h"
#include "tiling/exchange/encoding.h"
#include "tiling/exchange/low_latency_window.h"

namespace tilemoe::ops::ll_dispatch {

// Which of 32 consecutive tokens go to one rank, and how many earlier ones do.
struct Members {
  uint32_t bits;
  int32_t before;
};

struct Tiling {
  LinkTiling link;
  LowLatencyWindow window;
  Encoding encoding;
  int32_t tokens;
  int32_t experts;
  int32_t words;  // `Members` words for each rank: enough to hold the token one past the last.
  Divisor topk;
  Divisor slots;  // Fixed slots for each source rank.
  Divisor experts_per_rank;
  Divisor pieces_per_row;
  bool wide_ids;
  bool has_weights;

  Region<std::byte*> shared_windows;  // [R]
  Region<Members> shared_members;     // [R, words]
};

}  // namespace tilemoe::ops::ll_dispatch
