// Hopper's tile for small batches, where all that matters is to keep the weights streaming. They
// take the instruction's side of 64 rows, and the routes the side that can be short.
#pragma once

#include "op_kernel/gemm/epilogue.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::experts {

class NarrowConsumer {
 public:
  using Pipe = Pipeline<kHopperNarrow>;

  __device__ NarrowConsumer(const GemmParams& params, const Pipe& pipeline, int rows)
      : params_(params), pipeline_(pipeline), rows_(rows) {}

  __device__ void accumulate(PipelineState& stage) {
    const DType dtype = params_.desc.weights.dtype;
    if (dtype == DType::kBFloat16) {
      multiply<BFloat16>(stage);
    } else if (dtype == DType::kFloat16) {
      multiply<Half>(stage);
    } else {
      multiply<Float8Fn>(stage);
    }
  }

  // The sums are turned around in shared memory. Their set is free: to pass the last item's
  // meeting, every thread had finished the item before that.
  __device__ void write(const EpilogueParams& epilogue_params, int set) const {
    float* staged = block::shared(pipeline_.layout().acc) + set * Pipe::kRows * kPitch;
    TILEMOE_UNROLL
    for (int i = 0; i < kAccumulators; ++i)
      staged[matrix::column(i) * kPitch + wave::index() * matrix::kRows + matrix::row(i)] =
          acc_[0][i];
    pipeline_.meeting().arrive();
    pipeline_.meeting().wait(set);

    const Epilogue epilogue(params_, epilogue_params, pipeline_.work(set).column);
    const int vector_bits = lowest_bit(static_cast<uint32_t>(params_.tile_columns / kVector));
    const int vectors = round_up(rows_ << vector_bits, wave::kSize);
    for (const int i : Stride<int>{block::thread(), vectors, Pipe::kConsumerThreads}) {
      const int row = i >> vector_bits;
      epilogue.finish(staged + row * kPitch, row, i - (row << vector_bits));
    }
  }

 private:
  static constexpr int kAccumulators = Pipe::kRows / 2;
  static constexpr int kPitch = shape_of(kHopperNarrow).acc_pitch();

  template <class T>
  __device__ void multiply(PipelineState& stage) {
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
        const float block_scale = scales[Pipe::kRows + wave::index()];
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators; ++i)
          acc_[0][i] = fmaf(partial[0][i], scales[matrix::column(i)] * block_scale, acc_[0][i]);
      }
      Pipe::leave(pipeline_.empty(stage.index));
      stage.advance();
    }
  }

  const GemmParams& params_;
  const Pipe& pipeline_;
  const int rows_;
  float acc_[1][kAccumulators] = {};
};

}  // namespace tilemoe::experts
