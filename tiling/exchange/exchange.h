// The tiling that all collectives share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tiling/arena.h"
#include "tiling/dtype.h"
#include "tiling/exchange/window.h"
#include "tiling/pieces.h"
#include "tiling/plan.h"

namespace tilemoe {

inline constexpr int32_t kExchangeThreads = 512;

// The 16-byte words that a lane has in flight from each row of a sum.
inline constexpr int32_t kSumDepth = 2;
// The rows in flight while an owner sums a token's routes. Few of a token's routes share a rank.
inline constexpr int32_t kOwnerRows = 3;

// A collective takes three steps, in one launch or several. A step waits only for earlier steps of
// other ranks, so ranks that run them in lockstep never wait at all.
enum Step : uint32_t {
  kAnnounce = 1,  // Post a header to every rank.
  kTransfer = 2,  // Read every rank's header, move the data, signal done.
  kFinish = 4,    // Wait for every rank's done flags.
  kAllSteps = kAnnounce | kTransfer | kFinish,
};

// The steps of a `phase` attribute. `sending` are those in which this op's data leaves the rank.
template <class Phase>
constexpr uint32_t steps_of(Phase phase, uint32_t sending) {
  switch (phase) {
    case Phase::kSend:
      return sending;
    case Phase::kReceive:
      return kAllSteps & ~sending;
    case Phase::kAnnounce:
      return kAnnounce;
    case Phase::kTransfer:
      return kTransfer;
    case Phase::kFinish:
      return kFinish;
    default:
      return kAllSteps;
  }
}

// The 16-bit words of layer_id that go into its digest: word i × step for each i, up to the last.
struct LayerSamples {
  static constexpr int32_t kCount = 128;

  int32_t step;  // 0 if there is no layer_id.
  int32_t last;

  static LayerSamples of(int64_t bytes);
};

struct LinkTiling {
  int32_t rank;
  int32_t rank_size;
  int32_t local_rank;
  int32_t local_rank_size;
  int32_t max_tokens;
  uint32_t steps;
  bool one_device;
  CallSignature signature;
  LayerSamples layer;
  WindowLayout window;
  RankSet failed;
};

// A collective's LinkTiling. The caller fills in the signature, except for the op.
LinkTiling link_of(const GroupShape& group, Collective op, uint32_t steps);

// The same for a plan's group, which must be on one node.
LinkTiling tile_link(Plan& plan, Collective op, uint32_t steps);

// Adds a dispatch's identity: its token bound, and where to sample its layer_id.
template <class Call>
void identify(const Call& call, LinkTiling& link) {
  link.signature[kFieldBound] = static_cast<int32_t>(call.token_bound);
  link.layer = LayerSamples::of(call.LayerRows * call.LayerColumns * itemsize(call.Layer));
}

// The blocks of a dispatch or combine: `wanted`, or the group's setting for 0.
int32_t exchange_blocks(const GroupShape& group, int64_t wanted);

int32_t exchange_threads(const Platform& platform);

// One peer as a block sees it, in shared memory.
struct Peer {
  std::byte* window;
  int32_t sent;            // Rows that this rank dispatches to the peer.
  int32_t first_sent;      // The first of the `sent` rows, among all that the peer receives.
  int32_t received;        // Rows that the peer dispatches to this rank.
  int32_t first_received;  // The first of the `received` rows, among all that arrive here.
};

}  // namespace tilemoe
