#include "tiling/gemm/split_k.h"

#include <algorithm>

namespace tilemoe::ops::linear::split_k {

bool tile(const Call& call, Plan& plan) {
  const Platform& platform = plan.platform;
  const int64_t n_tiles = ceil_div(call.N, kTile);
  const int64_t tiles = ceil_div(call.T, kTile) * n_tiles;

  // Such small tiles read their operands many times, which pays only while cores are to spare.
  // float32 weights have no other key.
  if (plan.key() != kFloat16ByFloat32 && plan.key() != kBFloat16ByFloat32) {
    const Key own = call.Row == DType::kFloat16 ? kSplitFloat16 : kSplitBFloat16;
    plan.prefer(!call.invariant && tiles <= 2 * platform.cores ? own : kNarrow);
    if (plan.key() != own) return false;
  }
  if (tiles > INT32_MAX / 2) refuse(call.T, " rows by ", call.N, " are too many for this key");

  const int64_t most_waves = std::min(kThreads, platform.max_threads) / platform.wave;
  const auto waves = static_cast<int32_t>(std::min(ceil_div(call.D, kKBlock), most_waves));
  Arena shared(16);
  plan.make_tiling<Tiling>() = {
      .m = static_cast<int32_t>(call.T),
      .n = static_cast<int32_t>(call.N),
      .k = static_cast<int32_t>(call.D),
      .tiles = static_cast<int32_t>(tiles),
      .n_tiles = Divisor::of(n_tiles),
      .bias = call.Bias,
      .float32_out = call.Out == DType::kFloat32,
      .partials = shared.add<float>(waves * kTile * kTile),
  };
  const auto blocks = static_cast<int32_t>(std::min<int64_t>(tiles, 2 * platform.cores));
  if (blocks > 0) plan.launches.push_back({0, blocks, waves * platform.wave, shared.size()});
  return true;
}

}  // namespace tilemoe::ops::linear::split_k
