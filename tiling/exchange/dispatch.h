#pragma once

#include <cstdint>

#include "generated/dispatch.h"
#include "tiling/exchange/dispatch_layout.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::dispatch {

// The 16-byte words that a lane holds of a piece. More than kLargeDepth would spill registers.
inline constexpr int32_t kLargeDepth = 12;
inline constexpr int32_t kSmallDepth = 4;

struct Tiling {
  LinkTiling link;
  dispatch_layout::Tiling layout;
  Pieces pieces;
  int32_t lookahead;  // How many pieces ahead a wave prefetches into L2.
  int32_t capacity;
  int32_t itemsize;
  int32_t id_bytes;  // 0 when no ids travel.
  int32_t scales;    // 32-bit words of scales in a row.
  bool has_weights;

  Region<Peer> shared_peers;  // [R]
};

// Whether every block should lay out a share of the tokens. Their grid barrier costs about as much
// as laying out one chunk.
constexpr bool prefers_all_lay_out(int64_t tokens) {
  return tokens > dispatch_layout::kChunkTokens;
}

// The shapes that ranks must agree on.
void fill_signature(const Call& call, CallSignature& signature);

}  // namespace tilemoe::ops::dispatch
