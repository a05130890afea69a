// The grouped product on Hopper's own instructions. pipeline.h has the protocol.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/sm90/consumer_narrow.h"
#include "op_kernel/gemm/sm90/consumer_wide.h"
#include "op_kernel/gemm/sm90/producer_rows.h"
#include "op_kernel/gemm/sm90/producer_weights.h"

namespace tilemoe::experts {
namespace {

template <int32_t kKey>
__device__ void prepare_epilogues(const KernelArgs& args, const GemmParams& params,
                                  const Pipeline<kKey>& pipeline) {
  for (PipelineState set{pipeline.kSets};; set.advance()) {
    pipeline.posted(set.index).wait(set.phase);
    const WorkTile work = pipeline.work(set.index);
    if (work.tile.rows == kNoRows) break;
    const EpilogueParams epilogue_params = pipeline.epilogue_params(args, params, set.index);
    for (const int i : wave::by_lane(work.tile.rows > 0 ? epilogue_params.count() : 0))
      epilogue_params.take(args, params, work, i);
    pipeline.prepared(set.index).arrive();
  }
  grid::await_previous();
}

template <class Tile>
__device__ void consume(const KernelArgs& args, const GemmParams& params,
                        const typename Tile::Pipe& pipeline) {
  grid::await_previous();
  args.write_route_weights(pipeline.kConsumerThreads);
  PipelineState stage{pipeline.stages()};
  for (PipelineState set{pipeline.kSets};; set.advance()) {
    const EpilogueParams epilogue_params = pipeline.epilogue_params(args, params, set.index);
    pipeline.posted(set.index).wait(set.phase);
    const int rows = uniform(pipeline.work(set.index).tile.rows);
    if (rows == kNoRows) return;
    Tile tile(params, pipeline, rows);
    if (rows > 0) tile.accumulate(stage);
    pipeline.prepared(set.index).wait(set.phase);
    tile.write(epilogue_params, set.index);
    pipeline.leave(pipeline.done(set.index));
  }
}

// The wide block has a core to itself, and its feeders give up registers for the others' sums. The
// narrow one is compiled for four times its threads, so that the next launches find registers
// beside it.
template <int32_t kKey, class Tile>
TILEMOE_KERNEL((Pipeline<kKey>::kConsumerThreads + kProducerThreads) *
               (kKey == kHopperWide ? 1 : 4))
void gemm_sm90(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
               TILEMOE_IN Context context) {
  if constexpr (hopper::kInstructions) {
    constexpr int kAtLaunch = 168;
    const Pipeline<kKey> pipeline(tiling.layout);
    pipeline.open();
    const KernelArgs args(arguments, tiling, context);
    const GemmParams& params = tiling.gemms[context.part];
    if (const int producer = uniform(wave::index()) - pipeline.kConsumerThreads / wave::kSize;
        producer >= 0) {
      if constexpr (kKey == kHopperWide) hopper::keep_registers<56, kAtLaunch>();
      if (producer < kRowProducerThreads / wave::kSize) {
        RowProducer<kKey>(args, params, pipeline).run();
      } else if (producer == kRowProducerThreads / wave::kSize) {
        WeightProducer<kKey>(args, params, pipeline).run();
      } else {
        TensorMaps<kKey>(args, params, pipeline).write();
        prepare_epilogues(args, params, pipeline);
      }
    } else {
      if constexpr (kKey == kHopperWide) hopper::keep_registers<224, kAtLaunch>();
      consume<Tile>(args, params, pipeline);
    }
  } else {
    hopper::unavailable();
  }
}

const RegisterFamily kHopperNarrowKernel(
    kHopperNarrow, kHopperNarrow,
    {{kGemm, kernel_entry<gemm_sm90<kHopperNarrow, NarrowConsumer>>()}});
const RegisterFamily kHopperWideKernel(
    kHopperWide, kHopperWide,
    {{kGemm, kernel_entry<gemm_sm90<kHopperWide, WideConsumer<false>>>()},
     {kGemmScaled, kernel_entry<gemm_sm90<kHopperWide, WideConsumer<true>>>()}});

}  // namespace
}  // namespace tilemoe::experts

#endif
