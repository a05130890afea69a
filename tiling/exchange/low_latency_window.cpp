#include "tiling/exchange/low_latency_window.h"

#include <algorithm>

namespace tilemoe {
namespace {

Alternating add_two(Arena& arena, int64_t bytes) {
  const int64_t each = round_up(bytes, kWindowAlignment);
  return {arena.add<std::byte>(2 * each), each};
}

}  // namespace

LowLatencyWindow LowLatencyWindow::of(const GroupShape& group) {
  const int64_t tokens = group.ll_max_tokens;
  const int64_t rows = group.rank_size * tokens;
  const int64_t row_bytes = group.max_row_bytes;
  const int64_t scale_bytes = group.max_scales * int64_t{sizeof(float)};

  LowLatencyWindow window{};
  window.end = WindowLayout::of(group).bytes;
  if (tokens == 0) return window;

  Arena outbox(kWindowAlignment);
  window.outbox = {
      .scales = outbox.add<std::byte>(tokens * scale_bytes),
      .x = outbox.add<std::byte>(tokens * row_bytes),
  };
  Arena inbox(kWindowAlignment);
  window.inbox = {
      .counts = inbox.add<int32_t>(round_up(kMaxExperts, group.rank_size)),
      .routes = inbox.add<uint64_t>(rows * group.max_topk),
  };

  Arena arena(kWindowAlignment);
  arena.add<std::byte>(window.end);
  window.recv_x = add_buffer<std::byte>(arena, rows * row_bytes);
  window.recv_scales = add_buffer<std::byte>(arena, rows * scale_bytes);
  window.recv_topk_ids =
      add_buffer<std::byte>(arena, rows * group.max_topk * int64_t{sizeof(int64_t)});
  window.recv_topk_weights = add_buffer<float>(arena, rows * group.max_topk);
  window.recv_src = add_buffer<int32_t>(arena, rows);
  window.recv_rows = arena.add<int32_t>(group.rank_size);
  window.outboxes = add_two(arena, outbox.size());
  window.inboxes = add_two(arena, inbox.size());
  window.combine_x = add_buffer<std::byte>(arena, group.ll_combine_rows * row_bytes);
  window.landings = add_two(arena, tokens * std::max(group.rank_size, group.max_topk) * row_bytes);
  window.end = arena.size();
  return window;
}

}  // namespace tilemoe
