#include "tiling/exchange/window.h"

#include <algorithm>

namespace tilemoe {
namespace {

// What a rank can send in one notify_dispatch, over all peers.
constexpr int64_t kAllToAllBytes = 512 << 10;

// A layer that returns a row for each route needs top-k rows a token in combine's two buffers. On
// few ranks that is more than a combine does. The default max_topk is far above any model's, so it
// gets that room only for one token.
int64_t landing_rows(const GroupShape& group) {
  const int64_t tokens =
      group.max_topk < kMaxTopK ? group.max_tokens : std::min(group.max_tokens, 1);
  return std::max(group.max_rows(), tokens * group.max_topk - group.max_rows());
}

}  // namespace

WindowLayout WindowLayout::of(const GroupShape& group) {
  const int64_t ranks = group.rank_size;
  const int64_t rows = group.max_rows();
  const int64_t payload = ranks * int64_t{sizeof(int32_t)} + ceil_div(kAllToAllBytes, ranks);

  WindowLayout window{};
  window.max_blocks = group.max_blocks;
  window.mailbox_bytes = static_cast<int32_t>(round_up(int64_t{sizeof(Header)} + payload, 128));

  Arena arena(kWindowAlignment);
  window.control = arena.add<Control>(1);
  window.peers = arena.add<std::byte*>(ranks);
  window.epochs = arena.add<Epoch>(kMaxExchangeBlocks);
  window.barriers = arena.add<Epoch>(int64_t{kBarrierCount} * group.max_blocks);
  window.notices = arena.add<FaultNotice>(ranks);
  window.done_flags = arena.add<Epoch>(ranks * group.max_blocks);
  window.mailboxes = arena.add<std::byte>(2 * ranks * window.mailbox_bytes);
  window.recv_x = add_buffer<std::byte>(arena, rows * group.max_row_bytes);
  window.recv_scales =
      add_buffer<std::byte>(arena, rows * group.max_scales * int64_t{sizeof(float)});
  window.recv_topk_ids =
      add_buffer<std::byte>(arena, rows * group.max_topk * int64_t{sizeof(int64_t)});
  window.recv_topk_weights = add_buffer<float>(arena, rows * group.max_topk);
  window.recv_src = add_buffer<int32_t>(arena, rows);
  window.combine_x = add_buffer<std::byte>(arena, rows * group.max_row_bytes);
  window.landing = add_buffer<std::byte>(arena, landing_rows(group) * group.max_row_bytes);
  window.bytes = arena.size();
  return window;
}

}  // namespace tilemoe
