#include "tiling/exchange/dispatch_layout.h"

#include <algorithm>

namespace tilemoe::ops::dispatch_layout {

Tiling tile_layout(const Problem& problem, int32_t blocks, Arena& shared) {
  const int64_t counts = problem.rank_size + problem.experts;
  const int64_t experts_per_rank = ceil_div(problem.experts, problem.rank_size);
  return {
      .tokens = Shares::cut(problem.tokens, blocks, 1),
      .topk = static_cast<int32_t>(problem.topk),
      .experts = static_cast<int32_t>(problem.experts),
      .rank_size = static_cast<int32_t>(problem.rank_size),
      .experts_per_rank = static_cast<int32_t>(experts_per_rank),
      .by_topk = SmallDivisor::of(problem.topk),
      .by_experts_per_rank = SmallDivisor::of(experts_per_rank),
      .wide_ids = problem.id_type == DType::kInt64,
      .shared_counts = shared.add<int32_t>(counts),
      .shared_members = shared.add<Members>(problem.rank_size),
  };
}

void tile(const Call& call, Plan& plan) {
  // A second launch costs about as much as laying out one chunk.
  const int64_t chunks = ceil_div(call.T, kChunkTokens);
  plan.prefer(chunks <= 2 ? kOneBlock : kManyBlocks);
  const bool spread = plan.key() == kManyBlocks;
  const auto blocks =
      static_cast<int32_t>(spread ? std::clamp<int64_t>(chunks, 1, plan.platform.cores) : 1);

  Arena shared(16);
  Tiling& tiling = plan.make_tiling<Tiling>();
  tiling = tile_layout({call.T, call.K, call.num_experts, call.rank_size, call.Id}, blocks, shared);
  if (spread) tiling.add_block_counts(blocks, plan.workspace);
  const int32_t threads = exchange_threads(plan.platform);
  plan.launches.push_back({kCount, blocks, threads, shared.size()});
  if (spread) plan.launches.push_back({kRebase, blocks, threads, shared.size()});
}

}  // namespace tilemoe::ops::dispatch_layout
