#include "tiling/routing/quantize.h"

#include <algorithm>

namespace tilemoe::ops::quantize {

void tile(const Call& call, Plan& plan) {
  constexpr int64_t kResidentThreads = 1024;  // On a core, as registers allow.
  constexpr int32_t kSplitThreads = 256;
  constexpr int64_t kMaxBlocksPerRow = 64;
  const Platform& platform = plan.platform;
  const bool per_tensor = call.granularity == Granularity::kPerTensor;

  // Rows that leave cores idle are done soonest by many threads that each do little.
  if (!per_tensor && call.R <= platform.cores) {
    plan.prefer(call.Row == DType::kFloat32   ? kFewFp32
                : call.Row == DType::kFloat16 ? kFewFp16
                                              : kFewBf16);
  }
  const bool few = plan.key() >= kFewFp32;
  const bool split_rows = few && call.granularity == Granularity::kPer1x128;

  const int32_t held = few ? kVector : kHeldBytes / itemsize(call.Row);
  const int32_t most_threads =
      std::min(platform.max_threads, split_rows ? kSplitThreads : kMaxThreads);
  const auto threads = static_cast<int32_t>(std::clamp<int64_t>(
      round_up(ceil_div(call.H, held), platform.wave), platform.wave, most_threads));
  const auto measuring_blocks = static_cast<int32_t>(
      std::clamp<int64_t>(call.R, 1, platform.cores * (kResidentThreads / threads)));
  const int32_t piece_columns = threads * held;
  const int64_t blocks_per_row =
      split_rows ? std::clamp<int64_t>(ceil_div(call.H, piece_columns), 1, kMaxBlocksPerRow) : 1;

  Arena shared(16);
  plan.make_tiling<Tiling>() = {
      .tokens = static_cast<int32_t>(call.T),
      .rows = static_cast<int32_t>(call.R),
      .columns = static_cast<int32_t>(call.H),
      .piece_columns = piece_columns,
      .last_piece = static_cast<int32_t>((call.H - 1) / piece_columns * piece_columns),
      .blocks_per_row = static_cast<int32_t>(blocks_per_row),
      .measuring_blocks = measuring_blocks,
      .experts = call.E,
      .per_route = call.has_topk_ids,
      .wide_ids = call.Id == DType::kInt64,
      .by_pairs = split_rows && !call.has_smooth_scale && !call.has_topk_ids &&
                  call.H % (2 * kVector) == 0 && call.H <= blocks_per_row * piece_columns,
      .dtype = call.dtype,
      .granularity = call.granularity,
      .wave_peaks = shared.add<float>(threads / platform.wave),
      .block_peaks = plan.workspace.add<float>(per_tensor ? measuring_blocks : 0),
  };
  if (per_tensor) {
    plan.launches.push_back({kMeasure, measuring_blocks, threads, shared.size()});
    plan.launches.push_back({kFold, 1, threads, shared.size()});
  }
  if (call.R > 0)
    plan.launches.push_back(
        {kConvert, static_cast<int32_t>(call.R * blocks_per_row), threads, shared.size()});
}

}  // namespace tilemoe::ops::quantize
