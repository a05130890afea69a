#include "tiling/experts/sum.h"

namespace tilemoe::experts {
namespace {

// A stage for bfloat16 follows the one for float16.
int32_t stage_for(const gemm::Operand& rows, Stage in_fp16) {
  return in_fp16 + (rows.dtype == DType::kFloat16 ? 0 : 1);
}

}  // namespace

void add_sum(SumTiling tiling, int32_t columns, Plan& plan, SumHints hints) {
  const int64_t tokens = tiling.schedule.chunk_tokens;
  const int32_t choices = tiling.schedule.choices.value;
  const bool identity = tiling.identity_experts > 0;
  const bool many = !identity && !hints.discards && choices > streaming::kSumRows &&
                    tokens <= plan.platform.cores;
  // Its long pieces need tokens enough to fill the device.
  const bool sparse =
      hints.sparse && !identity && choices <= plan.platform.wave &&
      tokens * plan.platform.wave >= int64_t{plan.platform.cores} * streaming::kThreads;
  const int32_t words = sparse ? kSparseSumWords : many ? 1 : streaming::kSumDepth;
  const Pieces pieces = Pieces::cut(columns * tiling.in.itemsize, plan.platform, words);
  tiling.rows = {tokens, choices, pieces};
  plan.make_tiling<SumTiling>() = tiling;
  const Stage in_fp16 = identity         ? kSumIdentityFp16
                        : sparse         ? kSumSparseFp16
                        : hints.discards ? kSumDiscardingFp16
                        : many           ? kSumManyFp16
                                         : kSumFp16;
  plan.launches.push_back(
      streaming::launch(stage_for(tiling.in, in_fp16), tokens * pieces.per_row, plan.platform));
}

void add_sum_of_slabs(const SumTiling& tiling, int32_t columns, Plan& plan) {
  const gemm::Schedule& schedule = tiling.schedule;
  const int32_t wave = plan.platform.wave;
  const int32_t block_tokens = wave / schedule.choices.value;
  const int32_t slab_blocks = ceil_div(schedule.chunk_tokens, block_tokens);
  plan.make_tiling<SlabSumTiling>() = {.schedule = schedule,
                                       .in = tiling.in,
                                       .out = tiling.out,
                                       .weighted = tiling.weighted,
                                       .columns = columns,
                                       .block_tokens = block_tokens,
                                       .slab_blocks = Divisor::of(slab_blocks)};
  const int64_t words = int64_t{block_tokens} * schedule.choices.value * wave;
  plan.launches.push_back({stage_for(tiling.in, kSumSlabsFp16), schedule.slabs * slab_blocks, wave,
                           words * Pieces::kWordBytes});
}

}  // namespace tilemoe::experts
