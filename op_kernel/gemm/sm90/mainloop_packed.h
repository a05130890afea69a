// The mainloop for packed weights. A step widens one k-block of 64 B rows, and starts its wgmmas.
// Two sets of fragments take turns: while the tensor cores read one, the warps fill the other.
// All keys add in the same order, so a row's bits do not depend on the batch.
#pragma once

#include "op_kernel/gemm/dequantize.h"
#include "op_kernel/gemm/sm90/pair_layout.h"
#include "op_kernel/gemm/sm90/panels.h"

namespace tilemoe::gemm {

// Calls `use` with a Dequantizer: `Only`, unless that is void and the kernel is for all formats.
template <class T, class Only, class Use>
__device__ void with_format(const Packing& packing, Use use) {
  if constexpr (std::is_void_v<Only>) {
    with_dequantizer<T, true>(packing, use);
  } else {
    use(Only(packing.group));
  }
}

template <int32_t kKey, class T, class Only>
class PackedMainloop : PairLayout<kKey> {
  using Layout = PairLayout<kKey>;
  using Layout::kM, typename Layout::Accumulators;
  using Pipe = Pipeline<kKey>;

 public:
  __device__ PackedMainloop(const GemmParams& params, const Pipe& pipeline,
                            const RecordOffsets (&offsets)[kM], int rows)
      : params_(params),
        pipeline_(pipeline),
        offsets_(offsets),
        n_(round_up(rows, Layout::kRowStep)) {}

  // Returns the last stage, which it leaves to the caller to release.
  __device__ int run(Accumulators& acc, PipelineState& stage) {
    wgmma_.finish(acc);  // Or the compiler zeroes them among the first wgmmas.
    if constexpr (kM == 2) {
      by_k_blocks(acc, stage);
    } else {
      with_format<T, Only>(params_.desc.packing,
                           [&](const auto& dequantizer) { by_stages(dequantizer, acc, stage); });
    }
    return last_stage_;
  }

 private:
  // The medium key has registers for only one, as has the wide kernel for all formats. There the
  // other warpgroups keep the tensor cores busy.
  static constexpr int kSets =
      kKey == kHopperPackedMedium || (kM == 2 && std::is_void_v<Only>) ? 1 : 2;

  // A stage is one k-block, and the two steps are its two wgmmas of B rows. Some are always in
  // flight, so a stage is released one k-block late.
  //
  // The format is chosen in each step. With a loop for each, ptxas would give every loop fragment
  // registers of its own, run out, and serialise all wgmmas.
  __device__ void by_k_blocks(Accumulators& acc, PipelineState& stage) {
    for (const int k_block : one_by_one(uniform(params_.k_blocks))) {
      await(stage);
      TILEMOE_UNROLL
      for (int m = 0; m < kM; ++m) {
        with_format<T, Only>(params_.desc.packing, [&](const auto& dequantizer) {
          const auto stored = dequantizer.load(pipeline_.panel(stage.index, 0), offsets_[m]);
          wgmma_.template wait<kSets - 1>();
          if (m == kSets - 1 && k_block > 0) Pipe::arrive_as_warp(pipeline_.empty(last_stage_));
          widen(dequantizer, stored, m % kSets);
        });
        wgmma_.start(acc[m], fragments_[m % kSets], rows(stage.index, 0), n_);
      }
      last_stage_ = stage.index;
      stage.advance();
    }
    wgmma_.finish(acc);
  }

  // A stage is several k-blocks, each of them a step. There are few stages, so each is released
  // as soon as can be, and other warpgroups fill the pause.
  template <class Dequantizer>
  __device__ void by_stages(const Dequantizer& dequantizer, Accumulators& acc,
                            PipelineState& stage) {
    constexpr int kDepth = Pipe::kStageKBlocks;
    const int record_bytes = pipeline_.record_bytes();
    const auto load = [&](int index) {
      return dequantizer.load(pipeline_.panel(stage.index, 0) + index * record_bytes, offsets_[0]);
    };
    const auto steps = [&](int first, auto count) {
      auto stored = load(first);
      TILEMOE_UNROLL
      for (int i = 0; i < count; ++i) {
        if (i >= kSets) wgmma_.template wait<kSets - 1>();
        widen(dequantizer, stored, i % kSets);
        if (i + 1 < count) stored = load(first + i + 1);
        wgmma_.start(acc[0], fragments_[i % kSets], rows(stage.index, first + i), n_);
      }
      wgmma_.finish(acc);
    };
    for (int left = uniform(params_.k_blocks);; left -= kDepth) {
      await(stage);
      if (left >= kDepth) {
        steps(0, std::integral_constant<int, kDepth>{});
      } else {
        for (const int i : one_by_one(left)) steps(i, std::integral_constant<int, 1>{});
      }
      last_stage_ = stage.index;
      stage.advance();
      if (left <= kDepth) break;
      Pipe::arrive_as_warp(pipeline_.empty(last_stage_));
    }
  }

  __device__ void await(const PipelineState& stage) const {
    pipeline_.full(stage.index).wait(stage.phase);
    hopper::acquire_for_wgmma();
  }

  __device__ hopper::Swizzled<> rows(int stage, int index) const {
    return first_rows_.from_row(stage * Pipe::kStageRows + index * Pipe::kRows);
  }

  template <class Dequantizer>
  __device__ void widen(const Dequantizer& dequantizer, const typename Dequantizer::Stored& stored,
                        int set) {
    dequantizer.widen(stored, [&](int row, int j, uint32_t pair) {
      fragments_[set][j / 2].parts[j % 2 * 2 + row] = pair;
    });
  }

  const GemmParams& params_;
  const Pipe& pipeline_;
  const RecordOffsets (&offsets_)[kM];
  const int n_;
  const hopper::Swizzled<> first_rows_{uniform(Pipe::operand(0).start)};
  hopper::WgmmaOfAnyN<T> wgmma_;
  Word fragments_[kSets][hopper::kMmasPerRow];
  int last_stage_ = 0;
};

}  // namespace tilemoe::gemm
