#include "tiling/exchange/exchange.h"

#include <algorithm>

namespace tilemoe {

LayerSamples LayerSamples::of(int64_t bytes) {
  const auto words = static_cast<int32_t>(std::min<int64_t>(bytes / 2, INT32_MAX));
  // An odd step visits different columns, and both halves of 32-bit elements.
  return {words == 0 ? 0 : words / kCount | 1, words - 1};
}

LinkTiling link_of(const GroupShape& group, Collective op, uint32_t steps) {
  LinkTiling link{
      .rank = group.rank,
      .rank_size = group.rank_size,
      .local_rank = group.rank % group.node_size,
      .local_rank_size = group.node_size,
      .max_tokens = group.max_tokens,
      .steps = steps,
      .one_device = group.one_device,
      .signature = {},
      .layer = {},
      .window = WindowLayout::of(group),
      .failed = group.failed,
  };
  link.signature[kFieldOp] = static_cast<int32_t>(group.caller.value_or(op));
  link.signature[kFieldVariant] = group.layer_settings;
  return link;
}

LinkTiling tile_link(Plan& plan, Collective op, uint32_t steps) {
  if (plan.group->node_size < plan.group->rank_size)
    refuse("the group spans nodes, and this op serves one");
  plan.steps = steps;
  return link_of(*plan.group, op, steps);
}

int32_t exchange_blocks(const GroupShape& group, int64_t wanted) {
  if (wanted < 0 || wanted > group.max_blocks) {
    refuse("blocks is ", wanted, ", but a rank of this group can keep 1 to ", group.max_blocks,
           " resident");
  }
  return wanted == 0 ? group.blocks : std::min(static_cast<int32_t>(wanted), group.usable_blocks);
}

int32_t exchange_threads(const Platform& platform) {
  return std::min(kExchangeThreads, platform.max_threads);
}

}  // namespace tilemoe
