// The weight gradient's GEMM on Hopper: its consumers, and the kernel that gives each warp its
// role. gradient_pipeline.h has their protocol.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/gradient_boxes.h"
#include "op_kernel/gemm/sm90/gradient_producer.h"
#include "op_kernel/gemm/sm90/gradient_rows.h"
#include "op_kernel/gemm/sm90/token_sums.h"

namespace tilemoe::gemm {
namespace {

constexpr Registers kRegisters{.at_launch = 168, .producer = 56, .consumer = 224};

// Each of the two warpgroups has 64 rows of the tile. `Rows` takes them to D; see gradient_rows.h.
template <class T, class Rows>
class GradientConsumer : GradientPipeline {
 public:
  __device__ explicit GradientConsumer(const GradientPipeline& pipeline)
      : GradientPipeline(pipeline) {}

  __attribute__((always_inline)) __device__ void run() {
    PipelineState stage{kStages};
    GradientSums sums = {};  // A tile's first wgmma overwrites them.
    GradientTiles tiles(args_, tiling_);
    for (int routes = tiles.routes().rows; !tiles.done();) {
      const int tile = tiles.number();
      const int mmas = ceil_div(routes, kMmaRoutes);
      rows_.begin(tile, mmas / hopper::kMmasPerRow);
      const auto find_next = [&] {
        tiles.advance();
        routes = tiles.routes().rows;
      };
      mmas > 0 ? mainloop(sums, mmas, stage, find_next) : find_next();
      rows_.end(tile, sums, mmas > 0);
    }
    rows_.finish();
  }

 private:
  static constexpr int kMmaRoutes = kKBlockRoutes / hopper::kMmasPerRow;

  // One k-block's wgmmas are always in flight, so a stage is released one k-block late. The last
  // k-block leaves out those that would have no route. `meanwhile` runs beside the last wgmmas.
  template <class Work>
  __device__ void mainloop(GradientSums& sums, unsigned mmas, PipelineState& stage,
                           Work meanwhile) {
    hopper::Wgmma<T, true, true> wgmma;
    int in_flight = 0;
    const auto await_stage = [&] {
      full(stage.index).wait(stage.phase);
      hopper::acquire_for_wgmma();
    };
    const auto a = [&] { return a_.from_row(stage.index * GradientStages::kStageRows); };
    const auto b = [&] { return b_.from_row(stage.index * GradientStages::kStageRows); };
    const int k_blocks = mmas / hopper::kMmasPerRow;
    for (const int k_block : one_by_one(k_blocks)) {
      await_stage();
      wgmma.start(sums, a(), b(), k_block > 0);
      wgmma.template wait<1>(sums);
      if (k_block > 0) release(in_flight);
      rows_.beside(k_block);
      in_flight = stage.index;
      stage.advance();
    }
    if (const int rest = mmas % hopper::kMmasPerRow; rest > 0) {
      await_stage();
      for (const int mma : one_by_one(rest)) {
        wgmma.start_one(sums, a(), b(), k_blocks > 0 || mma > 0, mma);
        wgmma.template wait<1>(sums);
        if (k_blocks > 0 && mma == 0) release(in_flight);
      }
      in_flight = stage.index;
      stage.advance();
    }
    meanwhile();
    wgmma.template wait<0>(sums);
    release(in_flight);
  }

  __device__ void release(int stage) const {
    wave::sync();
    if (!hopper::elected()) return;
    empty(stage).arrive();
    if (multicasts_) empty(stage).arrive_in(block::index() % 2 ^ 1);
  }

  __device__ static hopper::Swizzled<true> in_first_stage(int row) {
    return {uniform(GradientStages::operand<true>(0, row).start)};
  }

  const bool multicasts_ = multicasts();
  const hopper::Swizzled<true> a_ =
      in_first_stage(block::thread() / hopper::kWarpgroupThreads * hopper::kBoxSide);
  const hopper::Swizzled<true> b_ = in_first_stage(GradientStages::kRows);
  Rows rows_{*this};
};

TILEMOE_KERNEL(kHopperWeightGradient.threads)
void weight_gradient_sm90(TILEMOE_IN Arguments arguments, TILEMOE_IN WeightGradientTiling tiling,
                          TILEMOE_IN Context context) {
  const KernelArgs args(arguments, tiling.schedule, context);
  const GradientPipeline pipeline(args, tiling);
  pipeline.init();
  tiling.independent ? grid::acquire_earlier() : grid::await_previous();
  grid::admit_next();
  if (uniform(wave::index()) >= GradientStages::kConsumerWarps) {
    hopper::keep_registers<kRegisters.producer, kRegisters.at_launch>();
    const int warp = uniform(wave::index()) - GradientStages::kConsumerWarps;
    constexpr int kBoxWarp = gathering_threads(true) / wave::kSize;
    if (uniform(int{pipeline.pitch_of_b() > 0}) == 0) {
      GradientProducer<false>(pipeline).run();
    } else if (warp < kBoxWarp) {
      GradientProducer<true>(pipeline).run();
    } else if (warp == kBoxWarp) {
      GradientBoxLoader(pipeline).run();
    }
    if (const TokenSums& sums = tiling.desc.sums; warp > kBoxWarp && sums.in.present())
      sums.in.dtype == DType::kFloat16 ? sum_tokens<Half>(args, sums)
                                       : sum_tokens<BFloat16>(args, sums);
  } else {
    hopper::keep_registers<kRegisters.consumer, kRegisters.at_launch>();
    const auto consume = [&]<class T>(T /*type*/) __attribute__((always_inline)) {
      tiling.desc.accumulates ? GradientConsumer<T, AddedRows>(pipeline).run()
                              : GradientConsumer<T, StoredRows<T>>(pipeline).run();
    };
    tiling.desc.a.dtype == DType::kFloat16 ? consume(Half{}) : consume(BFloat16{});
  }
  // A block stays while the other may still release its stages.
  if (tiling.paired) hopper::cluster_sync();
  grid::outlast_previous();
}

const RegisterForChip kHopperWeightGradientKernel(Chip::kSm90,
                                                  {{kWeightGradient,
                                                    kernel_entry<weight_gradient_sm90>()}});

}  // namespace
}  // namespace tilemoe::gemm

#endif
