// Timestamps that exchange kernels leave when tracing is on.
#pragma once

#include <cstdint>

namespace tilemoe {

// What a block has just finished. The time since its previous mark was spent on that.
enum Milestone : int32_t {
  kStarted,
  kLaidOut,
  kStaged,
  kPosted,
  kMoved,
  kSignalled,
  kEnded,
  kGotHeader,  // kGotHeader and kGotDone have a mark for each peer.
  kGotDone,
};

struct TraceMark {
  uint64_t ns;  // 0 if never written.
  uint32_t epoch;
  int32_t op;
};

// Every mark of the latest calls has a place of its own, so that leaving one is a single store.
struct TraceRing {
  TraceMark* marks;  // Null when tracing is off.
  int32_t calls;     // The calls that the ring holds: a power of two.
  int32_t blocks;
  int32_t ranks;

  constexpr int32_t marks_per_block() const { return kGotHeader + 2 * ranks; }

  constexpr int64_t index(uint64_t epoch, int32_t block, Milestone milestone, int32_t peer) const {
    const auto call = static_cast<int64_t>(epoch & (calls - 1));
    const int32_t mark = milestone == kGotDone ? kGotHeader + ranks : milestone;
    return (call * blocks + block) * marks_per_block() + mark + peer;
  }
};

}  // namespace tilemoe
