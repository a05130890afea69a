#pragma once

#include <cstdint>

#include "generated/dispatch.h"
#include "tiling/exchange/dispatch_layout.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::dispatch {

// The words that a lane holds of a piece. Any more, and registers would spill.
inline constexpr int32_t kLargeDepth = 12;
inline constexpr int32_t kSmallDepth = 4;

struct Tiling {
  LinkTiling link;
  dispatch_layout::Tiling layout;
  Pieces pieces;
  int32_t lookahead;  // Pieces for each wave that are on their way to the cache.
  int32_t capacity;
  int32_t itemsize;
  int32_t id_bytes;  // 0 when no ids travel.
  int32_t scales;    // Words a row.
  bool has_weights;

  Region<Peer> shared_peers;  // [R]
};

// Whether every block should lay out a share of the tokens. A barrier among them costs about as
// much as a round of the layout.
constexpr bool prefers_all_lay_out(int64_t tokens) {
  return tokens > dispatch_layout::kRoundTokens;
}

// Fills in all but `tiling.link`, of which it adds the signature. dispatch_by_expert uses this too.
Launch tile_dispatch(const Call& call, bool all_lay_out, Tiling& tiling, Plan& plan);

}  // namespace tilemoe::ops::dispatch
