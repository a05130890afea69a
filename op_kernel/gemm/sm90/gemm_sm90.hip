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

template <int32_t kKey, bool kTransposed>
__device__ void run_setup_warp(const KernelArgs& args, const Tiling& tiling,
                               const Pipeline<kKey>& pipeline) {
  const GemmParams& params = tiling.gemm;
  TensorMaps<kKey, kTransposed>(args, params, tiling.tma).write(pipeline);
  for (PipelineState slot{kTileSlots};; slot.advance()) {
    pipeline.posted(slot.index).wait(slot.phase);
    const WorkTile work = pipeline.work(slot.index);
    if (work.tile.rows == kNoRows) break;
    if (work.tile.rows > 0)
      pipeline.epilogue_params(args, params, slot.index)
          .template load_as_wave<Pipeline<kKey>::kRows>(args, params, work);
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
  Consumer consumer(args, params, pipeline);
  for (PipelineState slot{kTileSlots};; slot.advance()) {
    pipeline.posted(slot.index).wait(slot.phase);
    const int rows = uniform(pipeline.work(slot.index).tile.rows);
    if (rows == kNoRows) return consumer.flush();
    consumer.consume(rows, slot, stage);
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
  constexpr bool kCanPair = config_of(kKey).clusters;
  constexpr int kAtLaunch = 168;
  const Pipeline<kKey> pipeline(tiling.shared);
  pipeline.init(kCanPair && tiling.gemm.paired);
  const KernelArgs args(arguments, tiling.schedule, context);
  if (const int producer = uniform(wave::index()) - pipeline.kConsumerWarps; producer >= 0) {
    if constexpr (kMovesRegisters) hopper::keep_registers<56, kAtLaunch>();
    if (tiling.gemm.prefetch == PdlPrefetch::kWeights) grid::acquire_earlier();
    if (producer < kRowProducerWarps) {
      RowProducer<kKey, Consumer::kTransposed>(args, tiling.gemm, pipeline).run();
    } else if (producer == kRowProducerWarps) {
      WeightProducer<kKey, Consumer::kTransposed>(args, tiling.gemm, tiling.tma, pipeline).run();
    } else {
      run_setup_warp<kKey, Consumer::kTransposed>(args, tiling, pipeline);
    }
  } else {
    if constexpr (kMovesRegisters) hopper::keep_registers<224, kAtLaunch>();
    run_consumer<Consumer>(args, tiling.gemm, pipeline);
  }
}

template <bool kTransposed>
const void* narrow() {
  return kernel_entry<gemm_sm90<kHopperNarrow, NarrowConsumer<kTransposed>>>();
}

template <class Scaled, Extras kExtras, bool kTransposed = false>
const void* wide() {
  return kernel_entry<gemm_sm90<kHopperWide, WideConsumer<Scaled, kExtras, kTransposed>>>();
}

const RegisterForKey kHopperNarrowKernels(kHopperNarrow, {{kGemm, narrow<false>()},
                                                          {kGemmTransposed, narrow<true>()}});

const RegisterForKey kHopperWideKernels(kHopperWide,
                                        {
                                            {kGemm, wide<void, Extras::kAll>()},
                                            {kGemmSwiglu, wide<void, Extras::kSwiglu>()},
                                            {kGemmTransposed, wide<void, Extras::kAll, true>()},
                                            {kFirstFp8, wide<Float8Fn, Extras::kAll>()},
                                            {kFirstFp8Swiglu, wide<Float8Fn, Extras::kSwiglu>()},
                                            {kSecondFp8, wide<Float8Fn, Extras::kScales>()},
                                            {kFirstInt8, wide<int8_t, Extras::kAll>()},
                                            {kSecondInt8, wide<int8_t, Extras::kScales>()},
                                        });

}  // namespace
}  // namespace tilemoe::gemm

#endif
