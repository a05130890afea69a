#pragma once

#include <cstdint>

#include "generated/moe_gate_dispatch.h"
#include "tiling/routing/sort.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::moe_gate_dispatch {

// kSelect runs before the sort's stages, and kCopy after them.
enum Stage : int32_t { kSelect = sorting::kStages, kCopy };

inline constexpr int32_t kDropped = -1;

struct Tiling {
  sorting::Tiling sort;
  Pieces pieces;
  int32_t tokens;
  int32_t topk;
  int32_t capacity;
  int32_t rows;  // Of y.
  int32_t itemsize;
  bool padded;

  // In the workspace.
  Region<int32_t> targets;  // [tokens, topk]: each route's row, or kDropped
  Region<bool> is_empty;    // [rows]: whether no route fills a row
};

}  // namespace tilemoe::ops::moe_gate_dispatch
