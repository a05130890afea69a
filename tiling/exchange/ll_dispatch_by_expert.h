#pragma once

#include <cstdint>

#include "generated/ll_dispatch_by_expert.h"
#include "tiling/exchange/encoding.h"
#include "tiling/exchange/low_latency_window.h"
#include "tiling/routing/sort.h"

namespace tilemoe::ops::ll_dispatch_by_expert {

// The 16-byte words of a row, and the scales, that a lane holds while it pulls a piece from an
// outbox. With 32 lanes they cover a whole fp8 token of up to 8,192 columns.
inline constexpr int32_t kFetchDepth = 16;
inline constexpr int32_t kFetchScales = 2;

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

  // [R] every rank's window. A failed rank has none, so this rank's own stands in for it.
  Region<std::byte*> shared_windows;
  // Shared memory of the finish step, which aliases the sort's.
  Region<int32_t> shared_tokens;  // [R]
  Region<int32_t> shared_starts;  // [L, R] and the total
};

}  // namespace tilemoe::ops::ll_dispatch_by_expert
