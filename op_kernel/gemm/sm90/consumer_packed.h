// The consumers for packed weights. A and B are swapped, as wgmma takes only its m side from
// registers: the weights are widened there, and never stored wide. The routes are on its n side,
// which is as long as a work tile needs, so a thin expert costs only its own rows.
#pragma once

#include "op_kernel/gemm/sm90/epilogue_packed.h"
#include "op_kernel/gemm/sm90/mainloop_packed.h"

namespace tilemoe::gemm {

template <int32_t kKey, class T>
class PackedConsumer : PackedLayout<kKey> {
  using Layout = PackedLayout<kKey>;
  using Layout::kM, typename Layout::Accumulators, typename Layout::Factors;

 public:
  static constexpr bool kTransposed = false;
  static constexpr Registers kRegisters =
      kM == 2 ? Registers{.at_launch = 168, .producer = 56, .consumer = 224}
              : Registers{.at_launch = 64, .producer = 48, .consumer = 80};
  using Pipe = Pipeline<kKey>;

  __device__ PackedConsumer(const KernelArgs& args, const GemmParams& params, const Pipe& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  __device__ void consume(int rows, const PipelineState& slot, PipelineState& stage) const {
    const int columns = uniform(params_.desc.n - pipeline_.work(slot.index).column);
    if (rows == 0 || (second_warpgroup_ && 2 * columns <= params_.tile_columns)) {
      pipeline_.skip_stages(rows == 0 ? 0 : params_.k_blocks, stage);
      return pipeline_.prepared(slot.index).wait(slot.phase);
    }
    Accumulators acc = {};
    float unit = 0;
    int last_stage = 0;
    with_dequantizer<T>(
        params_.desc.packing, [&]<class Dequantizer>(const Dequantizer& dequantizer) {
          PackedMainloop<kKey, T, Dequantizer> mainloop(params_, pipeline_, dequantizer, rows);
          last_stage = mainloop.run(acc, stage);
          unit = Dequantizer::unit();
        });
    Factors factors;
    read_factors(last_stage, unit, factors);
    Pipe::arrive_as_warp(pipeline_.empty(last_stage));

    pipeline_.prepared(slot.index).wait(slot.phase);
    const EpilogueParams loaded = pipeline_.epilogue_params(args_, params_, slot.index);
    const PackedEpilogue<kKey> epilogue(params_, loaded, pipeline_.work(slot.index).column,
                                        aligned_);
    epilogue.scale(acc, factors);
    epilogue.store(acc, rows);
  }

  __device__ static void flush() {}

 private:
  // The panels' trailers follow their last records.
  __device__ void read_factors(int last_stage, float unit, Factors& factors) const {
    const GemmDesc& desc = params_.desc;
    const unsigned records = (params_.k_blocks - 1U) % Pipe::kStageKBlocks + 1;
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kM; ++i) {
      const unsigned pair = Layout::pair(desc.gate, i / 2);
      const std::byte* trailer = pipeline_.panel(last_stage, pair / Layout::kPanelPairs) +
                                 records * desc.packing.record_bytes();
      factors[i / 2][i % 2] = unit * factor_of(trailer, pair % Layout::kPanelPairs * 2 + i % 2,
                                               PanelTag::of(desc.packing, desc.k));
    }
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const bool second_warpgroup_ =
      kM == 2 && uniform(block::thread() / hopper::kWarpgroupThreads) != 0;
  const bool aligned_ = uniform(static_cast<uint32_t>(args_.rows(params_.d.values).alignment())) %
                            (2 * kM * sizeof(uint16_t)) ==
                        0;
};

}  // namespace tilemoe::gemm
