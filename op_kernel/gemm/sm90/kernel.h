// The kernel of Hopper's grouped GEMM, which gives each warp its role. pipeline.h has their
// protocol.
#pragma once

#include "op_kernel/gemm/sm90/boxes.h"
#include "op_kernel/gemm/sm90/panels.h"
#include "op_kernel/gemm/sm90/producer_rows.h"
#include "op_kernel/gemm/sm90/producer_weights.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
__device__ void run_setup_warp(const KernelArgs& args, const Tiling& tiling,
                               const Pipeline<kKey>& pipeline) {
  const GemmParams& params = tiling.gemm;
  if constexpr (!Pipeline<kKey>::kPacked)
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
  constexpr Registers kRegisters = Consumer::kRegisters;
  constexpr bool kMovesRegisters = kRegisters.consumer > kRegisters.at_launch;
  constexpr bool kCanPair = config_of(kKey).clusters;
  using Loader = std::conditional_t<Pipeline<kKey>::kPacked, PanelLoader<kKey>,
                                    BoxLoader<kKey, Consumer::kTransposed>>;
  const Pipeline<kKey> pipeline(tiling.shared);
  pipeline.init(kCanPair && tiling.gemm.paired);
  const KernelArgs args(arguments, tiling.schedule, context);
  if (const int producer = uniform(wave::index()) - pipeline.kConsumerWarps; producer >= 0) {
    if constexpr (kMovesRegisters)
      hopper::keep_registers<kRegisters.producer, kRegisters.at_launch>();
    if (tiling.gemm.prefetch == PdlPrefetch::kWeights) grid::acquire_earlier();
    if (producer < kRowProducerWarps) {
      RowProducer<kKey, Consumer::kTransposed>(args, tiling.gemm, pipeline).run();
    } else if (producer == kRowProducerWarps) {
      WeightProducer<kKey, Loader>(args, tiling.gemm, tiling.tma, pipeline).run();
    } else {
      run_setup_warp<kKey, Consumer::kTransposed>(args, tiling, pipeline);
    }
  } else {
    if constexpr (kMovesRegisters)
      hopper::keep_registers<kRegisters.consumer, kRegisters.at_launch>();
    run_consumer<Consumer>(args, tiling.gemm, pipeline);
  }
}

}  // namespace tilemoe::gemm
