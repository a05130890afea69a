// The mainloop for packed weights. A step widens one k-block of 64 B rows, and starts its wgmmas.
// Two sets of fragments take turns: while the tensor cores read one, the warps fill the other.
// Both keys add in the same order, so a row's bits do not depend on the batch.
#pragma once

#include "op_kernel/gemm/dequantize.h"
#include "op_kernel/gemm/sm90/panels.h"

namespace tilemoe::gemm {

template <int32_t kKey, class T, class Dequantizer>
class PackedMainloop : PackedLayout<kKey> {
  using Layout = PackedLayout<kKey>;
  using Layout::kM, typename Layout::Accumulators;
  using Pipe = Pipeline<kKey>;

 public:
  __device__ PackedMainloop(const GemmParams& params, const Pipe& pipeline,
                            const Dequantizer& dequantizer, int rows)
      : params_(params),
        pipeline_(pipeline),
        dequantizer_(dequantizer),
        n_(round_up(rows, Layout::kRowStep)) {}

  // Returns the last stage, which it leaves to the caller to release.
  __device__ int run(Accumulators& acc, PipelineState& stage) {
    wgmma_.finish(acc);  // Or the compiler zeroes them among the first wgmmas.
    if constexpr (kM == 2) {
      by_k_blocks(acc, stage);
    } else {
      by_stages(acc, stage);
    }
    wgmma_.finish(acc);
    return last_stage_;
  }

 private:
  using Stored = typename Dequantizer::Stored;
  using Offsets = typename Dequantizer::Offsets;

  // A stage is one k-block, and the two steps are its two wgmmas of B rows. Some are always in
  // flight, so a stage is released one k-block late.
  __device__ void by_k_blocks(Accumulators& acc, PipelineState& stage) {
    for (const int k_block : one_by_one(uniform(params_.k_blocks))) {
      await(stage);
      const Stored stored[] = {load(stage.index, 0, 0), load(stage.index, kM - 1, 0)};
      wgmma_.template wait<1>();
      step(0, stored[0], acc[0], rows(stage.index, 0));
      wgmma_.template wait<1>();
      if (k_block > 0) Pipe::arrive_as_warp(pipeline_.empty(last_stage_));
      step(1, stored[1], acc[kM - 1], rows(stage.index, 0));
      last_stage_ = stage.index;
      stage.advance();
    }
  }

  // A stage is several k-blocks, each of them a step. There are few stages, so each is released
  // as soon as can be.
  __device__ void by_stages(Accumulators& acc, PipelineState& stage) {
    constexpr int kDepth = Pipe::kStageKBlocks;
    const auto steps = [&](int first, auto count) {
      TILEMOE_UNROLL
      for (int i = 0; i < count; ++i) {
        const Stored stored = load(stage.index, 0, first + i);
        if (i >= 2) wgmma_.template wait<1>();
        step(i % 2, stored, acc[0], rows(stage.index, first + i));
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
    hopper::fence_async_proxy();
  }

  __device__ const std::byte* records(int stage, int index) const {
    return pipeline_.panel(stage, 0) + index * record_bytes_;
  }

  // From a stage's first panel to the one that has this pair.
  __device__ uint32_t panel_offset(uint32_t pair) const {
    return pair / Layout::kPanelPairs * pipeline_.layout().panel_pitch;
  }

  __device__ Offsets offsets(int m) const {
    const uint32_t pair = Layout::pair(params_.desc.gate, m);
    const int lane = hopper::fresh_thread() % wave::kSize;
    Offsets own = dequantizer_.offsets(pair % Layout::kPanelPairs, lane % 4, panel_offset(pair));
    // The shuffles keep the compiler from rematerialising these in every k-block.
    own.codes = wave::shuffle(own.codes, lane);
    own.scales = wave::shuffle(own.scales, lane);
    return own;
  }

  __device__ hopper::Swizzled<> rows(int stage, int index) const {
    return first_rows_.from_row(stage * Pipe::kStageRows + index * Pipe::kRows);
  }

  __device__ Stored load(int stage, int m, int index) const {
    return dequantizer_.load(records(stage, index), offsets_[m]);
  }

  __device__ void step(int set, const Stored& stored, float (&acc)[Layout::kAccumulators],
                       hopper::Swizzled<> rows) {
    dequantizer_.widen(stored, [&](int row, int j, uint32_t pair) {
      fragments_[set][j / 2].parts[j % 2 * 2 + row] = pair;
    });
    wgmma_.start(acc, fragments_[set], rows, n_);
  }

  const GemmParams& params_;
  const Pipe& pipeline_;
  const Dequantizer& dequantizer_;
  const int n_;
  const int record_bytes_ = uniform(dequantizer_.record_bytes());
  const Offsets offsets_[2] = {offsets(0), kM == 2 ? offsets(1) : Offsets{}};
  const hopper::Swizzled<> first_rows_ = uniform(Pipe::operand(0));
  hopper::WgmmaFromRegisters<T> wgmma_;
  Word fragments_[2][hopper::kMmasPerRow];
  int last_stage_ = 0;
};

}  // namespace tilemoe::gemm
