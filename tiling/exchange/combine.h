#pragma once

#include <cstdint>

#include "generated/combine.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::combine {

// The rows that a lane has in flight while summing.
inline constexpr int32_t kSumRows = 6;

struct Tiling {
  LinkTiling link;
  Pieces copy_pieces;
  Pieces sum_pieces;
  int32_t tokens;
  int32_t topk;
  int32_t rows;  // Rows of x.
  bool weighted;
  bool queued;  // Whether waves claim pieces from a work queue, instead of by a grid stride.

  Region<Peer> shared_peers;  // [R]
};

// The steps in which data leaves a rank.
constexpr uint32_t sending_steps(bool push) { return push ? kAnnounce | kTransfer : kAnnounce; }

}  // namespace tilemoe::ops::combine
