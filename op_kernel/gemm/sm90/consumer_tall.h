// The two consumer warpgroups for 16-bit experts whose routes would leave the wide tiles half
// empty.
//
// A wide tile for an expert's last few routes loads all its weights again, and takes most of a full
// one's time. Here A and B are swapped: each warpgroup has 128 B rows on wgmma's m side, and the
// routes on its n, which is as long as the work tile needs. The scheduler shares an expert's routes
// out evenly.
#pragma once

#include "op_kernel/gemm/sm90/epilogue_pairs.h"
#include "op_kernel/gemm/sm90/epilogue_unrolled.h"

namespace tilemoe::gemm {

template <class T>
class TallConsumer : PairLayout<kHopperTall> {
 public:
  static constexpr bool kTransposed = false;
  static constexpr Registers kRegisters{.at_launch = 168, .producer = 56, .consumer = 224};
  using Pipe = Pipeline<kHopperTall>;

  __device__ TallConsumer(const KernelArgs& args, const GemmParams& params, const Pipe& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  __device__ void consume(int rows, const PipelineState& slot, PipelineState& stage) const {
    const WorkTile& work = pipeline_.work(slot.index);
    if (rows == 0 || (first_b_row_ > 0 && !needs_both(params_, work))) {
      if (uniform(int{work.has_stages()}) != 0) pipeline_.skip_stages(params_.k_blocks, stage);
      return pipeline_.prepared(slot.index).wait(slot.phase);
    }
    Accumulators acc = {};
    mainloop(acc, round_up(rows, kRowStep), stage);
    pipeline_.prepared(slot.index).wait(slot.phase);
    store(acc, slot.index);
  }

 private:
  __device__ void store(Accumulators& acc, int slot) const {
    const WorkTile& work = pipeline_.work(slot);
    const EpilogueParams loaded = pipeline_.epilogue_params(args_, params_, slot);
    const PairEpilogue<kHopperTall> general(params_, loaded, work.column, stores_whole_);
    if (loaded.affine()) [[unlikely]]
      general.scale(acc, {{1, 1}, {1, 1}}, true);

    const UnrolledEpilogue<kHopperTall, T> unrolled(params_, loaded, work, acc);
    if (params_.usual && stores_whole_) [[likely]] {
      unrolled.store();
    } else if (params_.d.format.dtype == DType::kFloat32) {  // Only linear's.
      unrolled.store_float32();
    } else {
      general.store(acc, uniform(work.tile.rows));
    }
  }

  // Some wgmmas are always in flight, so a stage is released during the next k-block.
  __device__ void mainloop(Accumulators& acc, int n, PipelineState& stage) const {
    hopper::WgmmaOfAnyN<T> wgmma;
    wgmma.finish(acc);  // Or the compiler zeroes them among the first wgmmas.
    int in_flight = 0;
    for (const int k_block : one_by_one(uniform(params_.k_blocks))) {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::acquire_for_wgmma();
      const hopper::Swizzled<> routes = stages_.from_row(stage.index * Pipe::kStageRows);
      TILEMOE_UNROLL
      for (int m = 0; m < kM; ++m) {
        wgmma.start(acc[m], routes.from_row(Pipe::kRows + m * kPairs + first_b_row_), routes, n);
        wgmma.template wait<1>();
        if (m == 0 && k_block > 0) Pipe::arrive_as_warp(pipeline_.empty(in_flight));
      }
      in_flight = stage.index;
      stage.advance();
    }
    wgmma.finish(acc);
    Pipe::arrive_as_warp(pipeline_.empty(in_flight));
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const int first_b_row_ = uniform(block::thread() / hopper::kWarpgroupThreads * 64);  // In a box.
  const hopper::Swizzled<> stages_{uniform(Pipe::operand(0).start)};
  const bool stores_whole_ = PairEpilogue<kHopperTall>::stores_whole(args_.rows(params_.d.values));
};

}  // namespace tilemoe::gemm
