// The grouped GEMM on Hopper's TMA and wgmma. pipeline.h has the roles and their protocol.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/consumer_narrow.h"
#include "op_kernel/gemm/sm90/consumer_wide.h"
#include "op_kernel/gemm/sm90/producer_rows.h"
#include "op_kernel/gemm/sm90/producer_weights.h"

namespace tilemoe::gemm {
namespace {

template <int32_t kKey>
__device__ void run_setup_warp(const KernelArgs& args, const Tiling& tiling,
                               const Pipeline<kKey>& pipeline) {
  const GemmParams& params = tiling.gemm;
  TensorMaps<kKey>(args, params, tiling.tma).write(pipeline);
  for (PipelineState slot{kTileSlots};; slot.advance()) {
    pipeline.posted(slot.index).wait(slot.phase);
    const WorkTile work = pipeline.work(slot.index);
    if (work.tile.rows == kNoRows) break;
    const EpilogueParams epilogue_params = pipeline.epilogue_params(args, params, slot.index);
    for (const int i : wave::by_lane(work.tile.rows > 0 ? epilogue_params.count() : 0))
      epilogue_params.load(args, params, work, i);
    pipeline.prepared(slot.index).arrive();
  }
  grid::await_previous();
}

template <class Consumer>
__device__ void run_consumer(const KernelArgs& args, const GemmParams& params,
                             const typename Consumer::Pipe& pipeline) {
  grid::await_previous();
  args.write_route_weights(pipeline.kConsumerThreads);
  PipelineState stage{pipeline.stages()};
  for (PipelineState slot{kTileSlots};; slot.advance()) {
    const EpilogueParams epilogue_params = pipeline.epilogue_params(args, params, slot.index);
    pipeline.posted(slot.index).wait(slot.phase);
    const int rows = uniform(pipeline.work(slot.index).tile.rows);
    if (rows == kNoRows) return;
    Consumer consumer(params, pipeline, rows);
    if (rows > 0) consumer.accumulate(stage);
    pipeline.prepared(slot.index).wait(slot.phase);
    consumer.store(epilogue_params, slot.index);
    pipeline.arrive_as_warp(pipeline.done(slot.index));
  }
}

template <int32_t kKey, class Consumer>
TILEMOE_KERNEL((Pipeline<kKey>::kConsumerThreads + hopper::kWarpgroupThreads) *
               config_of(kKey).min_blocks)
void gemm_sm90(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
               TILEMOE_IN Context context) {
  // In a block that has all of an SM's registers, the producers give theirs to the consumers'
  // accumulators (setmaxnreg).
  constexpr bool kMovesRegisters = config_of(kKey).min_blocks == 1;
  constexpr int kAtLaunch = 168;
  const Pipeline<kKey> pipeline(tiling.shared);
  pipeline.init();
  const KernelArgs args(arguments, tiling.schedule, context);
  if (const int producer = uniform(wave::index()) - pipeline.kConsumerWarps; producer >= 0) {
    if constexpr (kMovesRegisters) hopper::keep_registers<56, kAtLaunch>();
    if (tiling.gemm.prefetch == PdlPrefetch::kWeights) grid::acquire_earlier();
    if (producer < kRowProducerWarps) {
      RowProducer<kKey>(args, tiling.gemm, pipeline).run();
    } else if (producer == kRowProducerWarps) {
      WeightProducer<kKey>(args, tiling.gemm, tiling.tma, pipeline).run();
    } else {
      run_setup_warp(args, tiling, pipeline);
    }
  } else {
    if constexpr (kMovesRegisters) hopper::keep_registers<224, kAtLaunch>();
    run_consumer<Consumer>(args, tiling.gemm, pipeline);
  }
}

const RegisterForKey kHopperNarrowKernel(
    kHopperNarrow, {{kGemm, kernel_entry<gemm_sm90<kHopperNarrow, NarrowConsumer>>()}});
const RegisterForKey kHopperWideKernels(
    kHopperWide, {{kGemm, kernel_entry<gemm_sm90<kHopperWide, WideConsumer<false>>>()},
                  {kGemmScaled, kernel_entry<gemm_sm90<kHopperWide, WideConsumer<true>>>()}});

}  // namespace
}  // namespace tilemoe::gemm

#endif
