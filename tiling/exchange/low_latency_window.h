// The part of a window that the low-latency mode uses. It follows the normal mode's, and is empty
// if the group has no ll_max_tokens. M below is that bound.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tiling/exchange/window.h"

namespace tilemoe {

// The limit on R × M: each block of ll_dispatch has a bitmap of that size in shared memory.
inline constexpr int32_t kMaxLowLatencyRows = 1 << 17;

// A double buffer, whose half a call chooses by the parity of its epoch.
struct Alternating {
  Region<std::byte> first;
  int64_t bytes;

  constexpr std::byte* in(void* window, Epoch epoch) const {
    return first.in(window) + static_cast<int64_t>(epoch % 2) * bytes;
  }
};

// What a rank of ll_dispatch_by_expert leaves for its peers to pull. Offsets count from the start
// of an outbox.
struct Outbox {
  Region<std::byte> scales;  // [M] rows
  Region<std::byte> x;       // [M] rows
};

// What the peers of a rank push to it in ll_dispatch_by_expert. Offsets count from the start of an
// inbox.
struct Inbox {
  Region<int32_t> counts;   // [R, L] each source's routes to each local expert
  Region<uint64_t> routes;  // [R, M, K] each source's token_slots, an entry in a word
};

struct LowLatencyWindow {
  // The fixed slots of ll_dispatch: [R, M] rows each, dense at the width of the call.
  Buffer<std::byte> recv_x;
  Buffer<std::byte> recv_scales;
  Buffer<std::byte> recv_topk_ids;
  Buffer<float> recv_topk_weights;
  Buffer<int32_t> recv_src;
  Region<int32_t> recv_rows;  // [R]

  Alternating outboxes;
  Outbox outbox;
  Alternating inboxes;
  Inbox inbox;

  Buffer<std::byte> combine_x;  // The rows that origins pull in ll_combine.
  Alternating landings;         // The rows that owners push: [R, M], or [M, K] by expert.

  int64_t end;  // The size of the whole window, in bytes.

  static LowLatencyWindow of(const GroupShape& group);
};

}  // namespace tilemoe
