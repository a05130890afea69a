#pragma once

#include <cstdint>

#include "generated/ll_combine.h"
#include "tiling/divisor.h"
#include "tiling/exchange/exchange.h"
#include "tiling/exchange/low_latency_window.h"

namespace tilemoe::ops::ll_combine {

// The words that a lane holds while copying, and the rows that it has in flight while summing.
inline constexpr int32_t kReturnDepth = 8;
inline constexpr int32_t kSumRows = 7;

enum class Form : int32_t {
  kSlots,      // x has a row for each token and rank, which returns as it is.
  kConverted,  // x has a row for each route, and the owner sums a token's.
  kByExpert,   // x has a row for each route, which returns as it is.
};

// Consecutive rows of an owner's that belong to one origin.
struct Run {
  int32_t first;
  int32_t count;
};

struct Origin {
  std::byte* window;
  int32_t entries;  // Its live entries among the fixed slots, or in slot_map.
};

struct Tiling {
  LinkTiling link;
  LowLatencyWindow window;
  Pieces return_pieces;
  Pieces sum_pieces;
  Divisor ranks;
  Divisor runs;  // That an owner has for an origin: one, or one for each local expert.
  Form form;
  int32_t tokens;
  int32_t topk;
  int32_t slots;       // For each source.
  int32_t rows;        // Of x,
  int32_t group_rows;  // and from one expert's first to the next's; 0 if packed.
  bool push;
  bool weighted;

  Region<Origin> shared_origins;  // [R]
  Region<Run> shared_runs;        // [R, runs]
};

}  // namespace tilemoe::ops::ll_combine
