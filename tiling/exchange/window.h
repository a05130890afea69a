// The layout of a rank's window, shared by the host and the kernels.
// op_kernel/exchange/link.h explains the protocol that runs over it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "collectives.h"
#include "tiling/arena.h"
#include "tiling/plan.h"

namespace tilemoe {

inline constexpr int32_t kMaxRanks = 384;
inline constexpr int32_t kMaxExchangeBlocks = 320;
inline constexpr int32_t kMaxTopK = 32;
inline constexpr int32_t kMaxTokens = 1 << 20;
inline constexpr int32_t kMaxExperts = 8192;
inline constexpr int64_t kWindowAlignment = 512;

struct RankSet {
  std::array<uint32_t, kMaxRanks / 32> bits{};

  constexpr bool contains(uint32_t rank) const { return (bits[rank / 32] >> rank % 32 & 1) != 0; }
  constexpr void add(uint32_t rank) { bits[rank / 32] |= 1U << rank % 32; }
  bool operator==(const RankSet&) const = default;
};

// What tiling knows of a group. All but `rank` is equal on every rank.
struct GroupShape {
  int32_t rank = 0;
  int32_t rank_size = 1;
  int32_t node_size = 1;  // Ranks on one node.
  int32_t max_tokens = 0;
  int32_t max_row_bytes = 0;
  int32_t max_topk = 0;
  int32_t max_scales = 0;
  int32_t blocks = 1;  // The blocks that an exchange uses by default.
  // The blocks that a rank can keep resident beside other ranks on its device.
  int32_t max_blocks = 1;
  // The most blocks that a rank launches, so that other kernels find a core.
  int32_t usable_blocks = 1;
  int32_t ll_max_tokens = 0;
  int32_t ll_combine_rows = 0;
  int64_t frame_bytes = 0;  // The window's room for frames. 0 on one node.
  bool one_device = false;  // Whether all ranks are streams of one process on one device.
  RankSet failed;           // The ranks that a recovery has left out.
  // The op whose name a collective goes by, if it runs as a part of that one.
  std::optional<Collective> caller;
  // These two are set only for the collectives that moe_layer calls.
  int32_t layer_settings = 0;  // The upper bits of kFieldVariant. See tiling/layer/settings.h.
  bool exact = false;          // As dispatch's attribute, for the ops that have none.

  constexpr int64_t max_rows() const { return int64_t{rank_size} * max_tokens; }
};

// The number of a call on its group. A flag holds the epoch that last raised it.
using Epoch = uint64_t;

// What all ranks must agree on in a call.
enum SignatureField : int32_t {
  kFieldOp,
  kFieldVariant,
  kFieldDType,
  kFieldWidth,
  kFieldExperts,
  kFieldTopK,
  kFieldIdType,
  kFieldWeights,
  kFieldScales,
  kFieldScaleType,
  kFieldBlocks,
  // The call's identity, in which 0 matches anything. See op_kernel/exchange/identity.h.
  kFieldBound,
  kFieldLayer,
  kFieldDispatch,
  kFieldCount,
};

inline constexpr int32_t kIdentityFields = kFieldCount - kFieldBound;

// Above these bits of kFieldVariant lie a layer's settings. A call that has none matches any.
inline constexpr int32_t kOwnVariantBits = 8;

// Whether two ranks' values of a field make their calls unfit for each other.
constexpr bool conflict(int32_t field, int32_t mine, int32_t theirs) {
  const bool unstated = mine >> kOwnVariantBits == 0 || theirs >> kOwnVariantBits == 0;
  return (mine ^ theirs) << (field == kFieldVariant && unstated ? 32 - kOwnVariantBits : 0) != 0;
}

using CallSignature = std::array<int32_t, kFieldCount>;

// The start of a mailbox. The payload follows.
struct alignas(64) Header {
  Epoch flag;
  CallSignature signature;
};

static_assert(sizeof(Header) == 64);

enum class FaultKind : int32_t {
  kNone,
  // Faults that poison the group.
  kTimeout,    // `peer` did not come within `limit` ms. If on node `value`, `index` is the Cut.
  kSignature,  // On field `index`, `peer` has `value` and `reporter` has `limit`.
  kHandle,     // `peer` has `value` rows for rank `index`; the handle of `reporter` says `limit`.
  kCount,      // `peer` has `value` rows for rank `index`, outside [0, limit].
  kFewRows,    // combine got `limit` rows for the `value` that were received.
  kBadRow,     // The handle of `reporter` has `value` for `peer`, outside [0, limit).
  kLeft,       // The host of `reporter` has begun a recovery.
  kAborted,    // The host of `reporter` has aborted the group.
  kOverlap,    // `reporter` ran two calls at once.
  // Bad data, which is raised once while the group goes on.
  kBadId,     // Token `index` names expert `value` of `limit`.
  kBadSlot,   // Token `index` has slot `value` on rank `peer`, which the handle does not hold.
  kCapacity,  // `value` rows arrived for a capacity of `limit`.
  kOverflow,  // `value` routes arrived for local expert `index`, which has room for `limit`.
  kInexact,   // Dtype `limit` cannot hold what `peer` has for expert `index`.
};

struct Fault {
  FaultKind kind;
  Collective op;
  int32_t reporter;
  int32_t peer;
  int64_t index;
  int64_t value;
  int64_t limit;
  Epoch epoch;
};

// `fault` may be read after `posted` is seen to be non-zero.
struct FaultNotice {
  uint32_t posted;
  Fault fault;
};

// Why the host has ended a rank's swaps with other nodes.
enum class Cut : uint32_t { kNone, kLate, kLost, kAborted };

// A rank's status, in mapped host memory: kernels write it, and the host reads it unsynchronised.
struct GroupStatus {
  FaultNotice poison;
  FaultNotice warning;  // The host clears `posted` when it has raised it.
  Epoch epoch;          // The epoch of the latest call to start.
  int32_t op;
  uint32_t aborted;                        // The host's request that every wait end.
  std::array<int32_t, kMaxRanks> awaited;  // Non-zero once a wait for that rank passes 1 ms.

  // Between nodes; see op_kernel/exchange/internode/round.h. Kernels write the first two.
  uint64_t swap_begun;
  uint64_t swap_ended;
  uint64_t swap_timeout_ms;
  uint32_t cut;          // A Cut.
  int32_t awaited_node;  // -1 unless the Transport knows which node it is waiting for.
};

// Grid barriers among a rank's own blocks.
enum GridBarrier : int32_t { kFirstBarrier, kSecondBarrier, kBarrierCount };

// Words that only the window's own rank writes.
struct Control {
  uint32_t poisoned;
  int32_t announced;   // Counts started calls, up from the first epoch's low bits.
  int32_t next_item;   // The work queue's counter, for the call in flight.
  uint64_t heartbeat;  // Changes every millisecond during a long wait.
  Epoch last_warning;  // The last call that reported bad data: one thread a call reports.
};

// A region of the window that callers may use for a tensor.
template <class T>
struct Buffer : Region<T> {
  int64_t bytes;

  constexpr WindowUse for_tensor(int32_t tensor) const { return {tensor, this->offset, bytes}; }
  constexpr WindowUse for_no_tensor() const { return for_tensor(WindowUse::kNoTensor); }
};

template <class T>
constexpr Buffer<T> add_buffer(Arena& arena, int64_t count) {
  return {arena.add<T>(count), count * int64_t{sizeof(T)}};
}

struct WindowLayout {
  // Private to the rank.
  Region<Control> control;
  Region<std::byte*> peers;  // [R] every rank's window, as this rank addresses it
  Region<Epoch> epochs;      // [kMaxExchangeBlocks] the next call's epoch, a copy for each block
  Region<Epoch> barriers;    // [kBarrierCount, max_blocks] flags of this rank's blocks

  // Written by peers.
  Region<FaultNotice> notices;  // [R]
  Region<Epoch> done_flags;     // [R, max_blocks] flags
  Region<std::byte> mailboxes;  // [2, R, mailbox_bytes]

  // The normal mode's buffers, of R × max_tokens rows each. Rows are dense at the width of the
  // call, not of the group.
  Buffer<std::byte> recv_x;
  Buffer<std::byte> recv_scales;
  Buffer<std::byte> recv_topk_ids;
  Buffer<float> recv_topk_weights;
  Buffer<int32_t> recv_src;
  Buffer<std::byte> combine_x;  // The rows that origins pull in a combine.
  Buffer<std::byte> landing;    // [R, max_tokens] rows that owners push in a combine, or more

  int64_t bytes;  // The window's size without the low-latency mode's part.
  int32_t mailbox_bytes;
  int32_t max_blocks;

  static WindowLayout of(const GroupShape& group);

  // Both of combine's buffers as one, where a layer's rows land by route.
  constexpr Buffer<std::byte> route_landing() const {
    return {{combine_x.offset}, landing.offset + landing.bytes - combine_x.offset};
  }

  constexpr int32_t payload_bytes() const { return mailbox_bytes - int32_t{sizeof(Header)}; }
};

}  // namespace tilemoe
