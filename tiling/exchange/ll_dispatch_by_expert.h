#pragma once

#include <cstdint>

#include "generated/ll_dispatch_by_expert.h"
#include "tiling/exchange/encoding.h"
#include "tiling/exchange/low_latency_window.h"
#include "tiling/routing/sort.h"

namespace tilemoe::ops::ll_dispatch_by_expert {

// The 16-byte words that a lane holds while it pulls a piece from an outbox.
inline constexpr int32_t kFetchDepth = 8;

struct Source {
  const std::byte* outbox;
  int32_t tokens;
};

struct Tiling {
  LinkTiling link;
  LowLatencyWindow window;
  Encoding encoding;
  sorting::Tiling sort;  // Block 0's sort of this rank's routes by expert.
  Pieces fetch_pieces;
  int32_t first_sender;  // The first block that writes rows to the outbox.
  int32_t tokens;
  int32_t local_experts;
  int32_t capacity;
  Divisor ranks;
  Divisor slots;  // Rows of slot_map for each source rank.
  bool padded;
  bool transpose_scales;

  // Shared memory of the finish step, which aliases the sort's.
  Region<Source> shared_sources;  // [R]
  Region<int32_t> shared_starts;  // [L, R] and the total
};

}  // namespace tilemoe::ops::ll_dispatch_by_expert
