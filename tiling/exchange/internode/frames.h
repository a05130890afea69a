// The frames that cross between nodes, and the part of a window that holds them.
// op_kernel/exchange/internode/round.h explains the protocol that runs over them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tiling/exchange/window.h"

namespace tilemoe::internode {

inline constexpr int64_t kFrameAlignment = 128;

constexpr bool spans_nodes(const GroupShape& group) { return group.node_size < group.rank_size; }

// The ranks of this rank's node as a group of their own, which has no buffers for rows. A group on
// one node is returned as it is.
GroupShape node_of(const GroupShape& group);

// What ranks must agree on besides the signature, numbered on from its fields.
enum Term : int32_t { kTermFrameTokens = kFieldCount, kTermInvariant, kTermCount };

constexpr bool is_identity(int32_t term) { return term >= kFieldBound && term < kFieldCount; }

// The first message of a frame. It has one size in every call, so it arrives even if the ranks
// disagree on the size of the body.
struct alignas(kFrameAlignment) FrameHeader {
  uint64_t stamp;  // Numbers the swap.
  int64_t used;    // The bytes of the body that hold something.
  std::array<int32_t, kTermCount> terms;
  uint32_t cut;  // Sent as 0. A verdict overwrites it with the sender's Cut.
  int32_t entries;
  int32_t tokens;     // The sender's, over all rounds.
  uint16_t exact;     // Whether the sender's host reads `used`.
  uint16_t weighted;  // Whether the routes of a combine have weights.
  uint64_t missing;   // On the way back, a MissingRow, or 0.
  Fault fault;        // What the sender is poisoned with, if anything. Its ranks are the group's.
};

// A route for which its owner holds no row, in one word so that any owner can store it.
struct MissingRow {
  int32_t token;
  int32_t owner;
  int32_t index;

  constexpr uint64_t word() const {
    return static_cast<uint64_t>(owner + 1) << 52 | static_cast<uint64_t>(token) << 32 |
           static_cast<uint32_t>(index);
  }

  static constexpr MissingRow of(uint64_t word) {
    return {static_cast<int32_t>(word >> 32 & (kMaxTokens - 1)),
            static_cast<int32_t>(word >> 52) - 1, static_cast<int32_t>(word)};
  }
};

struct Route {
  int16_t rank = -1;    // -1 unless the route ends on the frame's node.
  int16_t expert = -1;  // -1 if unrouted or unknown.
  int32_t index = -1;   // As in token_slots.
  float weight = 1;
};

// A frame's record of one token. The row comes first; it and the scales are empty in a combine.
struct Entry {
  Region<uint32_t> scales;
  Region<Route> routes;  // [K]
  Region<int32_t> token;
  int64_t bytes;

  static Entry of(int64_t row_bytes, int64_t scales, int64_t topk);
};

// A frame from this rank to each node, and one from each. Both have a place for this rank's own
// node: `out`'s is unused, and `in`'s is written by kernels.
struct Leg {
  Region<FrameHeader> headers_out;  // [nodes]
  Region<FrameHeader> headers_in;   // [nodes]
  Region<std::byte> out;            // [nodes, pitch]
  Region<std::byte> in;             // [nodes, pitch]
  int64_t pitch;                    // A body's bytes, with its padding.
};

enum Direction : int32_t { kOutward, kBack, kDirections };

// It follows the window of node_of(group), and is empty on one node.
struct FrameWindow {
  Region<FrameHeader> headers;  // [kDirections, 2, nodes]
  Region<uint64_t> missing;     // [nodes] a MissingRow of that node's origin; written by peers
  Region<int32_t> entries;      // [R] in each source's frame of this round
  Region<int32_t> starts;       // [R + 1], or by expert [L × R + 1]: each run's first row
  Buffer<std::byte> bodies;     // Each call divides them as its sizes need.
  int64_t end;                  // The size of the whole window, in bytes.

  static FrameWindow of(const GroupShape& group);

  // A leg without its bodies. Its two arrays of headers are adjacent.
  constexpr Leg leg(Direction direction, int64_t nodes) const {
    const int64_t bytes = nodes * int64_t{sizeof(FrameHeader)};
    const int64_t first = headers.offset + 2 * bytes * direction;
    return {.headers_out = {first}, .headers_in = {first + bytes}};
  }
};

// Bounds on GroupShape::frame_bytes. With the least, any call can carry a token in each round.
int64_t least_frame_bytes(const GroupShape& group);
int64_t default_frame_bytes(const GroupShape& group);

}  // namespace tilemoe::internode
