// The consumer warpgroup for small batches, where all that matters is to keep B streaming. A and B
// are swapped: the B rows take wgmma's m of 64, and the routes its n, which can be short.
#pragma once

#include "op_kernel/gemm/epilogue.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

class NarrowConsumer {
 public:
  using Pipe = Pipeline<kHopperNarrow>;

  __device__ NarrowConsumer(const GemmParams& params, const Pipe& pipeline, int rows)
      : params_(params), pipeline_(pipeline), rows_(rows) {}

  __device__ void accumulate(PipelineState& stage) {
    const DType dtype = params_.desc.b.format.dtype;
    if (dtype == DType::kBFloat16) {
      mainloop<BFloat16>(stage);
    } else if (dtype == DType::kFloat16) {
      mainloop<Half>(stage);
    } else {
      mainloop<Float8Fn>(stage);
    }
  }

  // The accumulators are transposed through the slot's shared memory. That is free: to pass the
  // previous tile's barrier, every consumer had finished the epilogue of the tile before it.
  __device__ void store(const EpilogueParams& epilogue_params, int slot) const {
    float* staged = block::shared(pipeline_.layout().acc) + slot * Pipe::kRows * kPitch;
    TILEMOE_UNROLL
    for (int i = 0; i < kAccumulators; ++i)
      staged[matrix::column(i) * kPitch + wave::index() * matrix::kRows + matrix::row(i)] =
          acc_[0][i];
    pipeline_.consumers().arrive();
    pipeline_.consumers().wait(slot);

    const Epilogue epilogue(params_, epilogue_params, pipeline_.work(slot).column);
    const int vector_bits = lowest_bit(static_cast<uint32_t>(params_.tile_columns / kVector));
    const int vectors = round_up(rows_ << vector_bits, wave::kSize);
    for (const int i : Stride<int>{block::thread(), vectors, Pipe::kConsumerThreads}) {
      const int row = i >> vector_bits;
      epilogue.store(staged + row * kPitch, row, i - (row << vector_bits));
    }
  }

 private:
  static constexpr int kAccumulators = Pipe::kRows / 2;  // In a thread.
  static constexpr int kPitch = config_of(kHopperNarrow).acc_pitch();
  static_assert(kTileSlots == 2, "a slot's index is the phase of the consumers' barrier");

  // In fp8 each k-block has accumulators of its own, which are scaled and promoted to acc_.
  template <class T>
  __device__ void mainloop(PipelineState& stage) {
    hopper::Wgmma<T> wgmma;
    float partial[1][kAccumulators] = {};
    float(&target)[1][kAccumulators] = Float8<T> ? partial : acc_;
    for ([[maybe_unused]] const int k_block : one_by_one(uniform(params_.k_blocks))) {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::fence_async_proxy();
      wgmma.start(target, Pipe::operand(stage.index, Pipe::kRows), Pipe::operand(stage.index),
                  !Float8<T>);
      wgmma.template wait<0>(target);
      if constexpr (Float8<T>) {
        const float* scales = pipeline_.scales(stage.index);
        const float b_scale = scales[Pipe::kRows + wave::index()];
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators; ++i)
          acc_[0][i] = fmaf(partial[0][i], scales[matrix::column(i)] * b_scale, acc_[0][i]);
      }
      Pipe::arrive_as_warp(pipeline_.empty(stage.index));
      stage.advance();
    }
  }

  const GemmParams& params_;
  const Pipe& pipeline_;
  const int rows_;
  float acc_[1][kAccumulators] = {};
};

}  // namespace tilemoe::gemm
