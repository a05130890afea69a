#pragma once

#include <cstdint>

#include "generated/ll_combine.h"
#include "tiling/divisor.h"
#include "tiling/exchange/exchange.h"
#include "tiling/exchange/low_latency_window.h"

namespace tilemoe::ops::ll_combine {

// The 16-byte words that a lane holds while copying.
inline constexpr int32_t kReturnDepth = 8;
// The rows that a lane has in flight while summing: a piece of a top-8 token takes one round trip.
inline constexpr int32_t kSumRows = 8;

enum class Form : int32_t {
  kSlots,      // x has a row for each token and rank, which returns as it is.
  kConverted,  // x has a row for each route, and the owner sums a token's.
  kByExpert,   // x has a row for each route, which returns as it is.
};

// Consecutive rows of an owner's x that return to one origin.
struct Run {
  int32_t first;
  int32_t count;
};

struct Origin {
  std::byte* window;
  // The tokens that the origin sent here: its used entries in the slots or slot_map.
  int32_t entries;
};

struct Tiling {
  LinkTiling link;
  LowLatencyWindow window;
  Pieces return_pieces;
  Pieces sum_pieces;
  Divisor ranks;
  Divisor runs;  // Runs for each owner and origin: one, or one for each local expert.
  Form form;
  int32_t tokens;
  int32_t topk;
  int32_t slots;       // Fixed slots for each source rank.
  int32_t rows;        // Rows of x.
  int32_t group_rows;  // Rows from one expert's group in x to the next; 0 if packed.
  bool weighted;

  Region<Origin> shared_origins;  // [R]
  Region<Run> shared_runs;        // [R, runs]
};

}  // namespace tilemoe::ops::ll_combine
