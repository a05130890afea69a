// The kernel of Hopper's grouped GEMM, which gives each warp its role. pipeline.h has their
// protocol.
#pragma once

#include "op_kernel/gemm/sm90/boxes.h"
#include "op_kernel/gemm/sm90/chain.h"
#include "op_kernel/gemm/sm90/panels.h"
#include "op_kernel/gemm/sm90/producer_rows.h"
#include "op_kernel/gemm/sm90/producer_rows_narrow.h"
#include "op_kernel/gemm/sm90/producer_rows_packed.h"
#include "op_kernel/gemm/sm90/producer_weights.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
__device__ void run_setup_warp(const KernelArgs& args, const Tiling& tiling,
                               const Pipeline<kKey>& pipeline) {
  const GemmParams& params = tiling.gemm;
  if constexpr (!Pipeline<kKey>::kPacked)
    TensorMaps<kKey, kTransposed>(args, params, tiling.tma).write(pipeline);
  ChainSignal<kKey> chain(args, params, pipeline);
  for (PipelineState slot{kTileSlots};; slot.advance()) {
    const hopper::Barrier posted = pipeline.posted(slot.index);
    pipeline.kPacked ? posted.sleep(slot.phase) : posted.wait(slot.phase);
    const WorkTile work = pipeline.work(slot.index);
    if (work.tile.rows > 0) {
      pipeline.epilogue_params(args, params, slot.index)
          .template load_as_wave<Pipeline<kKey>::kRows>(args, params, work, [&](int row) {
            return FewRoutes<kKey>::route(args, work.tile, row);
          });
    }
    pipeline.prepared(slot.index).arrive();
    if constexpr (Pipeline<kKey>::kChains) chain.follow_with(work, slot);
    if (work.tile.rows == kNoRows) break;
  }
  grid::await_previous();
}

template <int32_t kKey, class Producer>
__device__ void run_row_producer(const KernelArgs& args, const Tiling& tiling,
                                 const Pipeline<kKey>& pipeline) {
  Producer producer(args, tiling, pipeline);
  PipelineState stage{pipeline.stages()};
  PipelineState slot{kTileSlots};
  for (;; slot.advance()) {
    pipeline.posted(slot.index).wait(slot.phase);
    const WorkTile& work = pipeline.work(slot.index);
    const int rows = uniform(work.tile.rows);
    if (rows == kNoRows) break;
    if (uniform(int{work.has_stages()}) != 0) producer.produce(work, rows, stage);
    pipeline.arrive_as_warp(pipeline.done(slot.index));
  }
  if constexpr (Pipeline<kKey>::kDefersStores) pipeline.arrive_as_warp(pipeline.done(slot.index));
  grid::take_turn();
  // A thread must not exit before its cp.async copies have completed.
  commit_copies();
  await_copies(0);
}

template <class Consumer, class... More>
__device__ void run_consumer(const KernelArgs& args, const GemmParams& params,
                             const typename Consumer::Pipe& pipeline, const More&... more) {
  const bool follows = Consumer::Pipe::kChains && args.chained() && !args.is_first_gemm();
  if (!follows) grid::await_previous();
  if (follows || params.brief) grid::admit_next();
  args.write_route_weights<Consumer::Pipe::kGroupsRoutes>(pipeline.kConsumerThreads);
  PipelineState stage{pipeline.stages()};
  Consumer consumer(args, params, pipeline, more...);
  PipelineState slot{kTileSlots};
  for (;; slot.advance()) {
    pipeline.posted(slot.index).wait(slot.phase);
    const int rows = uniform(pipeline.work(slot.index).tile.rows);
    if (rows == kNoRows) break;
    consumer.consume(rows, slot, stage);
    pipeline.arrive_as_warp(pipeline.done(slot.index));
  }
  if constexpr (Consumer::Pipe::kDefersStores) {
    consumer.flush();
    // The setup warp may still be looking for the phase of `done` before the one that this ends.
    pipeline.prepared(slot.index).wait(slot.phase);
    pipeline.arrive_as_warp(pipeline.done(slot.index));
  }
  grid::await_previous();  // Only those that follow have not yet.
}

// A consumer that needs more than a Tiling also gets the `Given` that holds one.
template <int32_t kKey, class Consumer, class Given = Tiling>
TILEMOE_KERNEL((Pipeline<kKey>::kConsumerThreads + hopper::kWarpgroupThreads) *
               config_of(kKey).min_blocks)
void gemm_sm90(TILEMOE_IN Arguments arguments, TILEMOE_IN Given given, TILEMOE_IN Context context) {
  const Tiling& tiling = given;
  constexpr Registers kRegisters = Consumer::kRegisters;
  constexpr bool kMovesRegisters = kRegisters.consumer > kRegisters.at_launch;
  constexpr bool kCanPair = config_of(kKey).clusters;
  using PlainRows =
      std::conditional_t<kKey == kHopperNarrow, NarrowRowProducer<kKey, Consumer::kTransposed>,
                         RowProducer<kKey, Consumer::kTransposed>>;
  using Rows = std::conditional_t<Pipeline<kKey>::kPacked, PackedRowProducer<kKey>, PlainRows>;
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
      run_row_producer<kKey, Rows>(args, tiling, pipeline);
    } else if (producer == kRowProducerWarps) {
      WeightProducer<kKey, Loader>(args, tiling.gemm, tiling.tma, pipeline).run();
    } else {
      run_setup_warp<kKey, Consumer::kTransposed>(args, tiling, pipeline);
    }
  } else {
    if constexpr (kMovesRegisters)
      hopper::keep_registers<kRegisters.consumer, kRegisters.at_launch>();
    if constexpr (std::is_same_v<Given, Tiling>) {
      run_consumer<Consumer>(args, tiling.gemm, pipeline);
    } else {
      run_consumer<Consumer>(args, tiling.gemm, pipeline, given);
    }
  }
}

}  // namespace tilemoe::gemm
