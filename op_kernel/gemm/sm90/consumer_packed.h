// The consumers for packed weights. A and B are swapped, as wgmma takes only its m side from
// registers: the weights are widened there, and never stored wide. The routes are on its n side,
// which is as long as a work tile needs, so a thin expert costs only its own rows.
#pragma once

#include "op_kernel/gemm/sm90/epilogue_pairs.h"
#include "op_kernel/gemm/sm90/epilogue_unrolled.h"
#include "op_kernel/gemm/sm90/mainloop_packed.h"

namespace tilemoe::gemm {

template <int32_t kKey, class T, class Only = void>
class PackedConsumer : PairLayout<kKey> {
  using Layout = PairLayout<kKey>;
  using Layout::kM, typename Layout::Accumulators, typename Layout::Factors;

 public:
  static constexpr bool kTransposed = false;
  using Pipe = Pipeline<kKey>;
  static constexpr Registers kRegisters = kKey == kHopperPackedWide     ? Registers{168, 56, 224}
                                          : kKey == kHopperPackedNarrow ? Registers{64, 48, 80}
                                                                        : Registers{80, 48, 96};

  __device__ PackedConsumer(const KernelArgs& args, const GemmParams& params, const Pipe& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  __device__ void consume(int rows, const PipelineState& slot, PipelineState& stage) const {
    const bool needs_both = Layout::needs_both(params_, pipeline_.work(slot.index));
    const bool second_warpgroup = uniform(hopper::fresh_thread()) >= hopper::kWarpgroupThreads;
    if (rows == 0 || (second_warpgroup && !needs_both)) {
      pipeline_.skip_stages(rows == 0 ? 0 : ceil_div(params_.k_blocks, Pipe::kStageKBlocks), stage);
      return pipeline_.prepared(slot.index).wait(slot.phase);
    }
    Accumulators acc = {};
    const int last_stage =
        PackedMainloop<kKey, T, Only>(params_, pipeline_, lane().offsets, rows).run(acc, stage);
    Factors factors;
    const Lane own = lane();
    read_factors(own, last_stage, factors);
    Pipe::arrive_as_warp(pipeline_.empty(last_stage));

    pipeline_.prepared(slot.index).wait(slot.phase);
    const EpilogueParams loaded = pipeline_.epilogue_params(args_, params_, slot.index);
    const Epilogue epilogue(params_, loaded, pipeline_.work(slot.index).column, own.stores_whole);
    epilogue.scale(acc, factors, own.biased);
    if (params_.usual && own.stores_whole) [[likely]] {
      UnrolledEpilogue<kKey, T>(params_, loaded, pipeline_.work(slot.index), acc).store();
    } else {
      epilogue.store(acc, rows);
    }
  }

 private:
  using Epilogue = PairEpilogue<kKey>;

  // What a lane reads of a stage, in bytes from its first panel, and more that is the same for all
  // work tiles. Only the keys with small tiles have the registers to hold it.
  static constexpr bool kHoldsLane = kM == 1;
  struct Lane {
    RecordOffsets offsets[kM];
    uint32_t trailers[kM];
    float unit;
    bool biased;
    bool stores_whole;
  };

  __device__ Lane lane() const { return kHoldsLane ? lane_ : own_lane(); }

  // The shuffles keep the compiler from rematerialising the offsets in every k-block.
  __device__ Lane own_lane() const {
    const int lane = hopper::fresh_thread() % wave::kSize;
    const unsigned last_records = (params_.k_blocks - 1U) % Pipe::kStageKBlocks + 1;
    Lane own{.biased = static_cast<bool>(args_.view(params_.desc.bias)),
             .stores_whole = Epilogue::stores_whole(args_.rows(params_.d.values))};
    TILEMOE_UNROLL
    for (int m = 0; m < kM; ++m) {
      const uint32_t pair = Layout::pair(params_.desc.gate, m);
      const uint32_t panel = pair / kPanelPairs * pipeline_.layout().panel_pitch;
      RecordOffsets& offsets = own.offsets[m];
      with_format<T, Only>(params_.desc.packing, [&](const auto& dequantizer) {
        offsets = dequantizer.offsets(pair % kPanelPairs, lane % 4, panel);
        own.unit = dequantizer.unit();
      });
      offsets.codes = wave::shuffle(offsets.codes, lane);
      offsets.scales = wave::shuffle(offsets.scales, lane);
      own.trailers[m] = panel + last_records * pipeline_.record_bytes();
    }
    return own;
  }

  __device__ void read_factors(const Lane& lane, int last_stage, Factors& factors) const {
    const PanelTag tag = PanelTag::of(params_.desc.packing, params_.desc.k);
    TILEMOE_UNROLL
    for (int m = 0; m < kM; ++m) {
      const unsigned row =
          static_cast<unsigned>(Layout::pair(params_.desc.gate, m)) % kPanelPairs * 2;
      const std::byte* trailer = pipeline_.panel(last_stage, 0) + lane.trailers[m];
      factors[m][0] = lane.unit * factor_of(trailer, row, tag);
      factors[m][1] = lane.unit * factor_of(trailer, row + 1, tag);
    }
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const Lane lane_ = kHoldsLane ? own_lane() : Lane{};
};

}  // namespace tilemoe::gemm
