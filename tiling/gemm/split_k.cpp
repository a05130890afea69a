#include "tiling/gemm/split_k.h"

#include <algorithm>

#include "tiling/vectors.h"

namespace tilemoe::ops::linear::split_k {
namespace {

int64_t tiles_of(const Call& call, int32_t side) {
  return ceil_div(call.T, side) * ceil_div(call.N, side);
}

// The waves that share a sum, each taking this many of its terms at once.
int32_t waves_for(const Call& call, int32_t terms, const Platform& platform) {
  const int64_t most = std::min(kThreads, platform.max_threads) / platform.wave;
  return static_cast<int32_t>(std::min(ceil_div(call.D, terms), most));
}

// Dot products read their operands for each element, which pays only if all are resident at once.
bool dots_fit(const Call& call, const Platform& platform) {
  constexpr int32_t kBlocksPerCore = 8;
  constexpr int32_t kThreadsPerCore = 2048;
  const int32_t threads = waves_for(call, kVector * platform.wave, platform) * platform.wave;
  return call.T * call.N <=
         int64_t{platform.cores} * std::min(kBlocksPerCore, kThreadsPerCore / threads);
}

}  // namespace

bool tile(const Call& call, Plan& plan) {
  const Platform& platform = plan.platform;

  // Such small tiles read their operands many times, which pays only while cores are to spare.
  // float32 weights have no other key, and keep a row's bits at any number of tokens.
  const bool by_float32 = plan.key() == kFloat16ByFloat32 || plan.key() == kBFloat16ByFloat32;
  if (!by_float32) {
    const Key own = call.Row == DType::kFloat16 ? kSplitFloat16 : kSplitBFloat16;
    plan.prefer(!call.invariant && tiles_of(call, kTile) <= 2 * platform.cores ? own : kNarrow);
    if (plan.key() != own) return false;
  }
  const bool dots = !by_float32 && dots_fit(call, platform);
  const int32_t side = dots ? 1 : kTile;
  const int64_t tiles = tiles_of(call, side);
  if (tiles > INT32_MAX / 2) refuse(call.T, " rows by ", call.N, " are too many for this key");

  const int32_t waves = waves_for(call, dots ? kVector * platform.wave : kKBlock, platform);
  Arena shared(16);
  plan.make_tiling<Tiling>() = {
      .m = static_cast<int32_t>(call.T),
      .n = static_cast<int32_t>(call.N),
      .k = static_cast<int32_t>(call.D),
      .tiles = static_cast<int32_t>(tiles),
      .n_tiles = Divisor::of(ceil_div(call.N, side)),
      .bias = call.Bias,
      .float32_out = call.Out == DType::kFloat32,
      .partials = shared.add<float>(waves * side * side),
  };
  const int64_t blocks = dots ? tiles : std::min<int64_t>(tiles, 2 * platform.cores);
  if (blocks > 0) {
    plan.launches.push_back({dots ? kDots : kTiles, static_cast<int32_t>(blocks),
                             waves * platform.wave, shared.size()});
  }
  return true;
}

}  // namespace tilemoe::ops::linear::split_k
