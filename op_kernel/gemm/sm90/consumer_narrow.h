// The consumer warpgroup for small batches, where all that matters is to keep B streaming. A and B
// are swapped: the B rows take wgmma's m of 64, and the routes its n, which can be short.
#pragma once

#include "op_kernel/gemm/epilogue.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposedB>
class NarrowConsumer {
 public:
  static constexpr bool kTransposed = kTransposedB;
  static constexpr Registers kRegisters{.at_launch = 64};
  using Pipe = Pipeline<kKey>;

  __device__ NarrowConsumer(const KernelArgs& args, const GemmParams& params, const Pipe& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  __device__ void consume(int rows, const PipelineState& slot, PipelineState& stage) {
    const EpilogueParams loaded = pipeline_.epilogue_params(args_, params_, slot.index);
    TILEMOE_UNROLL
    for (int i = 0; i < kM * kAccumulators; ++i) acc_[i / kAccumulators][0][i % kAccumulators] = 0;
    if (rows > 0) accumulate(stage);
    pipeline_.prepared(slot.index).wait(slot.phase);
    store(loaded, rows, slot.index);
  }

  __device__ static void flush() {}

 private:
  static constexpr int kAccumulators = Pipe::kRows / 2;  // In a thread.
  static constexpr int kM = Pipe::kBRows / 64;           // The wgmmas of a k.
  static constexpr bool kTakesScales = config_of(kKey).takes_scaled && !kTransposed;
  static constexpr int kPitch = config_of(kKey).acc_pitch();
  static_assert(kTileSlots == 2, "a slot's index is the phase of the consumers' barrier");

  __device__ void accumulate(PipelineState& stage) {
    const DType dtype = params_.desc.b.format.dtype;
    if (dtype == DType::kBFloat16) {
      mainloop<BFloat16>(stage);
    } else if (!kTakesScales || dtype == DType::kFloat16) {
      mainloop<Half>(stage);
    } else if constexpr (kTakesScales) {
      dtype == DType::kInt8 ? scaled_mainloop<int8_t>(stage) : scaled_mainloop<Float8Fn>(stage);
    }
  }

  // The accumulators are transposed through the slot's shared memory. That is free: to pass the
  // previous tile's barrier, every consumer had finished the epilogue of the tile before it.
  __device__ void store(const EpilogueParams& epilogue_params, int rows, int slot) const {
    float* staged = block::shared(pipeline_.layout().acc) + slot * Pipe::kRows * kPitch;
    TILEMOE_UNROLL
    for (int i = 0; i < kM * kAccumulators; ++i) {
      const int m = i / kAccumulators;
      staged[matrix::column(i % kAccumulators) * kPitch + b_row(m, i % kAccumulators)] =
          acc_[m][0][i % kAccumulators];
    }
    pipeline_.consumers().arrive();
    pipeline_.consumers().wait(slot);

    const Epilogue epilogue(params_, epilogue_params, pipeline_.work(slot).column);
    const int vector_bits = lowest_bit(static_cast<uint32_t>(params_.tile_columns / kVector));
    const int vectors = round_up(rows << vector_bits, wave::kSize);
    for (const int i : Stride<int>{block::thread(), vectors, Pipe::kConsumerThreads}) {
      const int row = i >> vector_bits;
      epilogue.store(staged + row * kPitch, row, i - (row << vector_bits));
    }
  }

  // The B row of an accumulator, counting the gates first.
  __device__ int b_row(int m, int i) const {
    const int row = 64 * m + wave::index() * matrix::kRows + matrix::row(i);
    const bool mixed = kTransposed && params_.desc.gate == Gate::kInterleaved;
    return mixed ? row % 2 * (Pipe::kBRows / 2) + row / 2 : row;
  }

  // Calls `use()` once `acc` has each k-block's products.
  template <class T, class Use>
  __device__ void for_each_k_block(PipelineState& stage,
                                   matrix::AccumulatorOf<T> (&acc)[kM][1][kAccumulators], bool add,
                                   Use use) const {
    hopper::Wgmma<T, kTransposed> wgmma;
    for ([[maybe_unused]] const int k_block : one_by_one(uniform(params_.k_blocks))) {
      pipeline_.full(stage.index).wait(stage.phase);
      const bool stored = sizeof(T) == 1 && !params_.a.format.scaled();  // By QuantisedRows.
      stored ? hopper::fence_async_proxy() : hopper::acquire_for_wgmma();
      TILEMOE_UNROLL
      for (int m = 0; m < kM; ++m) {
        const auto b = Pipe::template operand<kTransposed>(stage.index, Pipe::kRows + 64 * m);
        wgmma.start(acc[m], b.or_core_matrices(params_.desc.shuffled), Pipe::operand(stage.index),
                    add);
      }
      TILEMOE_UNROLL
      for (auto& part : acc) wgmma.template wait<0>(part);
      use();
      Pipe::arrive_as_warp(pipeline_.empty(stage.index));
      stage.advance();
    }
  }

  template <class T>
  __device__ void mainloop(PipelineState& stage) {
    for_each_k_block<T>(stage, acc_, true, [] {});
  }

  // In 8 bits each k-block has accumulators of its own, which are scaled and promoted to acc_.
  template <class T>
  __device__ void scaled_mainloop(PipelineState& stage) {
    matrix::AccumulatorOf<T> partial[1][1][kAccumulators] = {};
    for_each_k_block<T>(stage, partial, false, [&] {
      const float* scales = pipeline_.scales(stage.index);
      const float b_scale = scales[Pipe::kRows + wave::index()];
      TILEMOE_UNROLL
      for (int i = 0; i < kAccumulators; ++i) {
        acc_[0][0][i] = fmaf(static_cast<float>(partial[0][0][i]),
                             scales[matrix::column(i)] * b_scale, acc_[0][0][i]);
      }
    });
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  float acc_[kM][1][kAccumulators] = {};
};

}  // namespace tilemoe::gemm
