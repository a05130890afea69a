#pragma once

#include <cstdint>

#include "generated/notify_dispatch.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::notify_dispatch {

// An expert's triple is (count, offset, the sender's tokens).
inline constexpr int32_t kTriple = 3;

// The variant field of notify_dispatch is a mask of these bits.
enum Sends : int32_t { kSendsTriples = 1, kSendsRankCounts = 2 };

// Sums of counts saturate at this value, which counts as inexact in every dtype.
inline constexpr uint32_t kTooMany = 0x7fffffff;

// The integers that a dtype holds exactly.
struct ExactRange {
  int32_t bits;
  uint32_t largest;

  constexpr bool holds(uint32_t value) const {
    const uint32_t lowest_bit = value & -value;
    return value == 0 || (value <= largest && value >> bits < lowest_bit);
  }
};

struct Tiling {
  LinkTiling link;
  Shares peers;        // A block's waves take one of its peers each.
  int32_t send_count;  // Elements of send_data for all peers together.
  int32_t slice;       // Elements of send_data for one peer.
  int32_t num_tokens;
  int32_t experts;
  ExactRange exact;
};

// Refuses what the group or the dtype cannot hold, and fills in the shapes that ranks must agree
// on.
ExactRange describe(const Call& call, const GroupShape& group, CallSignature& signature);

}  // namespace tilemoe::ops::notify_dispatch
