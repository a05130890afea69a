// The few launches that moe_layer makes itself, between the ops that it calls.
#pragma once

#include <cstdint>

#include "generated/moe_layer.h"
#include "tiling/divisor.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe::ops::moe_layer {

enum Stage : int32_t {
  kUnitRoutes,
  kSplitRoutes,
  kNextRound,
  kSendRows,
  kAddressRoutes,
  kAwaitRoutes,
  kSumReturnedFp16,
  kSumReturnedBf16
};

inline constexpr int32_t kRouteThreads = 256;
inline constexpr int32_t kRoundThreads = 1024;

// One route for each token, of one weight.
struct UnitRoutesTiling {
  int32_t tokens;
  float weight;
  Region<float> weights;
  Region<int32_t> ids;   // 0, or -1 for a padded token.
  Region<int32_t> rows;  // The token's number.
};

// Parts each token's routes into those to experts and those to identity experts. A padded token has
// neither. All results are [tokens, top-k].
struct SplitRoutesTiling {
  int32_t routes;
  Divisor topk;
  int32_t experts;
  int32_t identity_experts;
  Divisor per_rank;
  RankSet failed;

  bool given;  // Whether the routes are the caller's. Otherwise they are in `weights` and `ids`.
  bool wide_ids;
  DType given_weights;

  Region<float> weights;
  Region<std::byte> ids;           // Those of experts, and those out of range; else -1.
  Region<int32_t> identity_slots;  // The token's number, or -1.
  Region<int32_t> slots;           // The route's number, if a live rank has its expert.
};

// The received rows of the current round. See op_kernel/layer/rounds.hip.
struct Round {
  int32_t end;  // First, since ops read it as their count of rows.
  int32_t begin;
  int32_t routes_left;  // In the rows before `begin`.
};

struct NextRoundTiling {
  int32_t capacity;  // In routes.
  int32_t most_rows;
  int32_t topk;
  int32_t local_experts;
  bool wide_ids;

  // In the window if `in_window`, and otherwise in the workspace.
  bool in_window;
  Region<std::byte> ids;
  Region<int32_t> sources;

  Region<int32_t> rows;
  Region<int32_t> routes_per_expert;
  Region<Round> round;
  Region<int32_t> shared_sums;  // One for each wave.
};

// Where some rows lie: in an argument from its row `first` on, or else in the workspace.
struct RowsAt {
  bool in_argument;
  int32_t first;
  Region<std::byte> scratch;
  int64_t pitch;

  static RowsAt of(const Value& rows) {
    return {rows.home == Value::Home::kArgument,
            static_cast<int32_t>(rows.steps[0]),
            {rows.offset},
            rows.strides[0] * itemsize(rows.dtype)};
  }

  template <class Rows>
  constexpr Rows find(Rows argument, std::byte* workspace) const {
    if (!in_argument) return {scratch.in(workspace), pitch};
    return {argument.data + first * argument.pitch, argument.pitch};
  }
};

// The 16-byte words that a lane holds of a row that it sends.
inline constexpr int32_t kSendRowsDepth = 8;

// See op_kernel/layer/send_rows.hip.
struct SendRowsTiling {
  LinkTiling link;
  Range experts;  // The local ones, on any rank, whose rows this part completes.
  Pieces pieces;
  int32_t tokens;
  int32_t topk;
  int32_t per_rank;
  int32_t itemsize;
  int32_t id_words;     // 32-bit words in an id.
  int32_t scale_count;  // Of a row.
  RowsAt x;

  // In the workspace.
  Region<uint32_t> scales;
  Region<int32_t> ids;
  Region<int32_t> token_slots;
  Region<int32_t> rank_counts;

  Region<Peer> shared_peers;  // [R]
};

// The rows whose routes get an address.
enum class Arrived : int32_t {
  kReceived,  // All that dispatch received. Their addresses lie by route, and the others' by slot.
  kInRound,
  kInSlots,  // Those of ll_dispatch_by_expert's slot_map, whose numbers are their sources.
};

// See op_kernel/layer/return_routes.hip.
struct AddressRoutesTiling {
  Arrived arrived;
  int32_t most_rows;
  int32_t slots;
  bool wide_ids;
  Range experts;  // For kReceived, those whose ids are copied.
  Divisor topk;
  int32_t row_bytes;
  int32_t landing_tokens;  // Those whose routes the landing buffer holds.
  Divisor rank_tokens;     // A source is its rank times this, plus its token.

  // In the window.
  Region<Control> control;
  Region<std::byte*> peers;
  Region<int32_t> sources;
  Region<std::byte> ids;
  Region<std::byte> landing;

  Region<Round> round;  // For kReceived only its `end` is there.
  Region<int32_t> slot_map;
  Region<std::byte*> addresses;
  Region<int32_t> copied_ids;  // Only for kReceived.
};

struct AwaitRoutesTiling {
  LinkTiling link;
};

struct SumReturnedTiling {
  Pieces pieces;
  int32_t tokens;
  int32_t topk;
  int32_t experts;
  Divisor per_rank;
  RankSet failed;
  bool by_owner;  // Whether the sum of each owner's routes is rounded.
  bool wide_ids;
  Region<std::byte> landing;  // In the window.
  Region<float> weights;
  Region<std::byte> ids;
  RowsAt sums;  // In y, unless they are a step on the way there.
};

}  // namespace tilemoe::ops::moe_layer
