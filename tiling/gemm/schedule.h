// How a grouped GEMM's m is cut into row tiles, each of one expert.
//
// Route r is choice r % K of token r / K. The caller's rows lie by route, so nothing is permuted
// or padded in memory: a GEMM gathers and scatters them by the schedule's sorted order. Only rows
// in the workspace may lie in that order.
#pragma once

#include <cstdint>

#include "tiling/divisor.h"
#include "tiling/gemm/operand.h"

namespace tilemoe::gemm {

// Where the routes come from.
enum class Source : int32_t {
  kDense,   // Every token goes to the one expert.
  kIds,     // Top-k ids.
  kLogits,  // A router's logits, which a launch turns into ids.
  kLists,   // moe_sorting's lists, which a launch turns back into ids.
  kPadded,  // Counts. Expert e has the first routes of "token" e.
  kPacked,  // Counts. Expert e has the routes after expert e - 1's.
};

constexpr bool has_ids(Source source) {
  return source == Source::kIds || source == Source::kLogits || source == Source::kLists;
}

struct Routing {
  Source source;
  Operand ids;  // By route; or for kPadded and kPacked, the counts.
  Operand weights;
  Operand map;  // From an id to the expert here.
};

// Positions [first, first + rows) of the sorted order, which all go to one expert.
struct alignas(16) RowTile {
  int32_t expert;
  int32_t first;
  int32_t rows;
};

// All positions of one expert. Its row tiles have consecutive numbers, and all but the last are
// full.
struct alignas(16) Run {
  int32_t expert;
  int32_t first;
  int32_t rows;  // 0 if the expert is not here.
  int32_t first_tile;

  // At most `count` rows, after the first `skipped`.
  constexpr RowTile part(int32_t skipped, int32_t count) const {
    const int32_t left = rows > skipped ? rows - skipped : 0;
    return {expert, first + skipped, left < count ? left : count};
  }
};

struct alignas(8) RouteWeight {
  float weight;
  uint32_t routed : 1;     // Whether the route's expert is here.
  uint32_t position : 31;  // In the order, if the routes were sorted.
};

inline constexpr int32_t kFewRoutes = 32;  // One for each lane of a warp.

struct Schedule {
  Routing routing;
  int32_t experts;
  int32_t named_experts;  // Those that ids may name, before any map.
  int32_t tokens;
  int32_t chunk_tokens;  // Each of the plan's rounds takes a chunk of this many tokens.
  Divisor choices;       // K
  Divisor tile_rows;
  int32_t gemms;  // How many use this schedule. A GEMM's launch has its number as its part.

  // Whether the GEMMs read the ids themselves. Each route of a single token is a tile, and those of
  // a few tokens are grouped as sm90/few_routes.h says.
  bool unsorted;

  // Whether the second GEMM may start on a row tile while the first still computes others.
  bool chained;

  int16_t slabs;  // How many the last GEMM has, if it goes by those; see slabs.h.

  // In the workspace.
  Region<int32_t> tile_count;
  Region<int32_t> tile_counters;  // [gemms + slabs]: work tiles drawn by a GEMM, stored in a slab
  Region<Run> runs;               // By row tile.
  Region<int32_t> finished;  // By row tile, if chained: the first GEMM's work tiles stored in it
  Region<int32_t> order;     // The route at each position, if there are ids.
  Region<RouteWeight> route_weights;  // By route, if there are ids.
};

}  // namespace tilemoe::gemm
