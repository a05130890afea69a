// The plan of a collective between nodes. All such ops share one set of kernels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tiling/arguments.h"
#include "tiling/exchange/encoding.h"
#include "tiling/exchange/internode/frames.h"
#include "tiling/exchange/notify_dispatch.h"

namespace tilemoe::internode {

// What the kernels are registered under, in place of an op and its tiling key.
inline constexpr const char* kKernels = "internode";
enum Key : int32_t { kAnyDType, kFloat16, kBFloat16, kFloat32 };

enum Stage : int32_t {
  kSwap = -1,  // No kernel: the Transport moves the frames of the Direction in Launch::part.
  kLayOut,
  kPack,
  kPackQuantised,
  kMeet,
  kFetch,
  kReturnRows,
  kSumOnNode,
  kSumAtOrigin,
  kPackCounts,
  kFetchCounts,
  kEndDeferred,
};

// The 16-byte words that a lane holds while it copies a row, and the rows in flight in a sum.
inline constexpr int32_t kRowDepth = 8;
inline constexpr int32_t kRowsInFlight = 4;

// How rows lie on their owner.
enum class Form : int32_t {
  kNoRows,     // notify_dispatch has none.
  kRows,       // A row for each token, by source and with no gaps.
  kSlots,      // A row for each token, in its source's fixed slots.
  kConverted,  // A row for each route, which slot_map finds from the token's slot.
  kByExpert,   // A row for each route, by expert. A token's slots name experts.
};

// The tensors of all the ops, by their role. Those that a call lacks are null.
struct Tensors {
  Strided<const void> x;
  Strided<const void> topk_ids;
  Strided<const float> topk_weights;
  Strided<const void> scales;
  Strided<void> y;
  const void* layer_id;
  const int32_t* dispatch_id;
  int32_t* dispatch_id_out;
  int32_t* token_slots;
  int32_t* rank_counts;

  void* recv_x;
  void* recv_topk_ids;
  float* recv_topk_weights;
  void* recv_scales;
  int32_t* recv_src;
  int32_t* recv_rows;  // One count in kRows, and one for each source otherwise.
  int32_t* expert_counts;
  int32_t* slot_map;
  int64_t* layout_range;

  void* send_data;
  const int32_t* token_per_expert;
  const int32_t* tokens_per_rank;
  int32_t* send_data_offset;
};

struct Tiling {
  LinkTiling link;  // Among the ranks of this node, numbered from 0.
  FrameWindow window;
  std::array<Leg, kDirections> legs;
  Entry entry;
  int64_t table_bytes;  // The counts with which an outward body begins.

  int32_t rank;
  int32_t rank_size;
  int32_t node;
  int32_t nodes;
  int32_t max_tokens;    // The group's, in this mode.
  int32_t frame_tokens;  // The call's bound on any rank's tokens.
  int32_t round_tokens;
  int32_t rounds;
  bool exact;

  Form form;
  bool combines;
  bool lays_out;  // Whether token_slots and the counts are outputs.
  int32_t tokens;
  int32_t topk;
  int32_t experts;
  int32_t local_experts;
  int32_t
      rows;  // A dispatch's capacity, for each group if by expert; or the rows of a combine's x.
  bool has_ids;
  bool wide_ids;
  bool has_weights;

  // Dispatch.
  Encoding encoding;
  bool padded;
  bool transpose_scales;

  // Combine.
  DType dtype;
  Pieces sum_pieces;
  bool dense_x;               // Whether x comes without strides.
  bool invariant;             // Whether each route's row returns, in place of the node's sum.
  int32_t depth;              // The rows of an entry that can land on its relay.
  Region<std::byte> landing;  // [nodes, round_tokens, depth] rows, unless `invariant`
  Region<std::byte> sums;     // In the workspace: [T] rows, if y may be x and there are more rounds

  // notify_dispatch.
  int32_t slice;  // Elements of send_data for one rank.
  ops::notify_dispatch::ExactRange exact_range;

  Region<int32_t> places;  // [round_tokens, K] the entry of each route's token, in its node's frame
};

constexpr Key key_of(int32_t stage, DType dtype) {
  if (stage < kReturnRows || stage > kSumAtOrigin) return kAnyDType;
  return dtype == DType::kFloat16 ? kFloat16 : dtype == DType::kBFloat16 ? kBFloat16 : kFloat32;
}

// What the host needs to launch such a plan.
struct Crossing {
  static constexpr size_t kWords = sizeof(Tensors) / sizeof(int64_t);
  static constexpr int16_t kAbsent = -1;

  std::array<int16_t, kWords> words;  // Where each word of Tensors is in the op's own, or kAbsent.

  // The launches of all rounds in a row: this phase makes [begin, end), and from `deferred` on it
  // does so on the rail's own stream.
  size_t begin;
  size_t deferred;
  size_t end;
};

// Starts the tiling of `op`. The caller describes the call in it, and then finishes the plan.
Tiling& start_tiling(Plan& plan, Collective op, uint32_t steps, int64_t blocks);

// Cuts the call into rounds that fit the window, and adds the launches.
void finish_plan(Plan& plan, Tiling& tiling, Crossing crossing);

}  // namespace tilemoe::internode
