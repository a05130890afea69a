#include "tiling/exchange/internode/frames.h"

#include <algorithm>

#include "tiling/exchange/low_latency_window.h"

namespace tilemoe::internode {
namespace {

// The normal mode's frames hold this many rows for each of max_tokens, as the window of a node of
// eight ranks does. A call that needs more takes several rounds.
constexpr int64_t kRowsPerToken = 24;

// Room for each frame's table and padding. notify_dispatch has the largest table.
int64_t table_bytes(const GroupShape& group) {
  const int64_t nodes = group.rank_size / group.node_size;
  return 2 * int64_t{group.rank_size} * WindowLayout::of(group).mailbox_bytes +
         8 * (nodes + 1) * kFrameAlignment;
}

// A token's bytes in a call that has `rows` rows of it for each node.
int64_t token_bytes(const GroupShape& group, int64_t rows) {
  const int64_t nodes = group.rank_size / group.node_size;
  const int64_t beside_rows = 2 * Entry::of(0, group.max_scales, kMaxTopK).bytes;
  return nodes * (rows * round_up(group.max_row_bytes, 16) + beside_rows) +
         kMaxTopK * int64_t{sizeof(int32_t)};
}

// A row for each route goes out and comes in. Or the routes' rows land, and then their sum does so.
int64_t most_rows(int64_t topk) { return std::max(2 * topk, topk + 2); }

}  // namespace

GroupShape node_of(const GroupShape& group) {
  if (!spans_nodes(group)) return group;
  GroupShape node = group;
  node.rank = group.rank % group.node_size;
  node.rank_size = group.node_size;
  node.max_tokens = node.ll_max_tokens = node.ll_combine_rows = 0;
  return node;
}

Entry Entry::of(int64_t row_bytes, int64_t scales, int64_t topk) {
  Arena arena(sizeof(int32_t));
  arena.add<std::byte>(row_bytes);
  return {.scales = arena.add<uint32_t>(scales),
          .routes = arena.add<Route>(topk),
          .token = arena.add<int32_t>(1),
          .bytes = round_up(arena.size(), 16)};
}

FrameWindow FrameWindow::of(const GroupShape& group) {
  FrameWindow window{};
  window.end = LowLatencyWindow::of(node_of(group)).end;
  if (!spans_nodes(group)) return window;

  const int64_t nodes = group.rank_size / group.node_size;
  Arena arena(kWindowAlignment);
  arena.add<std::byte>(window.end);
  window.headers = arena.add<FrameHeader>(2 * nodes * kDirections);
  window.missing = arena.add<uint64_t>(nodes);
  window.entries = arena.add<int32_t>(group.rank_size);
  window.starts = arena.add<int32_t>(round_up(kMaxExperts, group.rank_size) + 1);
  window.bodies = add_buffer<std::byte>(arena, group.frame_bytes);
  window.end = arena.size();
  return window;
}

int64_t least_frame_bytes(const GroupShape& group) {
  const int64_t rows = std::max<int64_t>(most_rows(group.max_topk), group.node_size + 2);
  return table_bytes(group) + token_bytes(group, rows);
}

// The low-latency mode always gets room for one round, so its launches do not grow with the nodes.
int64_t default_frame_bytes(const GroupShape& group) {
  const int64_t worst = token_bytes(group, most_rows(group.max_topk));
  const int64_t budget = token_bytes(group, 0) + kRowsPerToken * round_up(group.max_row_bytes, 16);
  const int64_t bodies =
      std::max(group.max_tokens * std::min(worst, budget), group.ll_max_tokens * worst);
  return std::max(table_bytes(group) + bodies, least_frame_bytes(group));
}

}  // namespace tilemoe::internode
