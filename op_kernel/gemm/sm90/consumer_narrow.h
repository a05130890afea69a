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
    if (rows == 0) return pipeline_.prepared(slot.index).wait(slot.phase);
    Pipe::for_each_tile(params_, pipeline_.work(slot.index), [&](const WorkTile& tile) {
      TILEMOE_UNROLL
      for (int i = 0; i < kM * kAccumulators; ++i)
        acc_[i / kAccumulators][0][i % kAccumulators] = 0;
      accumulate(stage);
      pipeline_.prepared(slot.index).wait(slot.phase);
      const float* staged = transpose();
      params_.plain ? store_plainly(staged, loaded, rows, tile.column)
                    : store(staged, loaded, rows, tile.column);
    });
  }

 private:
  static constexpr int kAccumulators = Pipe::kRows / 2;  // In a thread.
  static constexpr int kM = Pipe::kBRows / 64;           // The wgmmas of a k.
  static constexpr bool kTakesScales = config_of(kKey).takes_scaled && !kTransposed;
  static constexpr int kPitch = config_of(kKey).acc_pitch();
  static constexpr int kDepth = Pipe::kStageKBlocks;
  static_assert(kDepth <= 2, "only a tile's last k-block can be left over");

  // Read anew, so that nothing that is computed from it holds a register through a mainloop.
  __device__ static int thread() { return static_cast<int>(hopper::fresh_thread()); }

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

  // The accumulators go to one of two buffers in shared memory, a route to a row. That one is free:
  // to pass the previous tile's barrier, every consumer had finished the epilogue of the one
  // before.
  __device__ const float* transpose() {
    float* staged = block::shared(pipeline_.layout().acc) + turn_ * Pipe::kRows * kPitch;
    TILEMOE_UNROLL
    for (int i = 0; i < kM * kAccumulators; ++i) {
      const int m = i / kAccumulators;
      staged[matrix::column(i % kAccumulators) * kPitch + b_row(m, i % kAccumulators)] =
          acc_[m][0][i % kAccumulators];
    }
    pipeline_.consumers().arrive();
    pipeline_.consumers().wait(turn_);
    turn_ ^= 1;
    return staged;
  }

  // The usual epilogue, an element to a thread. The general one takes a microsecond longer, most of
  // it in misses of the instruction cache, and a small batch waits for that twice.
  __device__ void store_plainly(const float* staged, const EpilogueParams& loaded, int rows,
                                int first_column) const {
    const int columns = params_.tile_columns;
    const int column_bits = lowest_bit(static_cast<uint32_t>(columns));
    const int within = thread() & (columns - 1);
    const int column = first_column + within;
    const int first_row = uniform(thread() >> column_bits);
    for (const int row : Stride<int>{first_row, rows, Pipe::kConsumerThreads >> column_bits}) {
      float value[] = {staged[row * kPitch + within]};
      if (params_.desc.gate != Gate::kNone)
        activate({Function::kSilu}, value, {staged[row * kPitch + columns + within]});
      std::byte* out = as_global(loaded.row(row).values);
      with_float_type(params_.d.format.dtype, [&]<class T>(T /*type*/) {
        if (column < params_.desc.n) reinterpret_cast<T*>(out)[column] = rounded<T>(value[0]);
      });
      wave::sync();
    }
  }

  template <class T>
  __device__ static T rounded(float value) {
    if constexpr (std::is_same_v<T, float>) {
      return value;
    } else {
      return {static_cast<uint16_t>(pack_pair<T>(value, 0))};
    }
  }

  __device__ void store(const float* staged, const EpilogueParams& loaded, int rows,
                        int column) const {
    const Epilogue epilogue(params_, loaded, column);
    const int vector_bits = lowest_bit(static_cast<uint32_t>(params_.tile_columns / kVector));
    const int first_of_wave = uniform(thread());
    for (const int first :
         Stride<int>{first_of_wave, rows << vector_bits, Pipe::kConsumerThreads}) {
      const int i = first + wave::lane();
      const int row = i >> vector_bits;
      epilogue.store(staged + row * kPitch, row, i - (row << vector_bits));
      wave::sync();  // Or the compiler would take the next tile's mainloop for divergent.
    }
  }

  // The B row of an accumulator, counting the gates first.
  __device__ int b_row(int m, int i) const {
    const int row = 64 * m + wave::index() * matrix::kRows + matrix::row(i);
    const bool mixed = kTransposed && params_.desc.gate == Gate::kInterleaved;
    return mixed ? row % 2 * (Pipe::kBRows / 2) + row / 2 : row;
  }

  // Calls `multiply(k_blocks)` once each stage is full, with its count of k-blocks as a constant.
  template <class Multiply>
  __device__ void for_each_stage(PipelineState& stage, Multiply multiply) const {
    const auto use = [&](auto k_blocks) {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::acquire_for_wgmma();
      multiply(k_blocks);
      Pipe::arrive_as_warp(pipeline_.empty(stage.index));
      stage.advance();
    };
    const unsigned k_blocks = uniform(params_.k_blocks);
    for ([[maybe_unused]] const int i : one_by_one(static_cast<int>(k_blocks / kDepth)))
      use(std::integral_constant<int, kDepth>{});
    if (k_blocks % kDepth != 0) use(std::integral_constant<int, 1>{});
  }

  template <class Wgmma, class Accumulators>
  __device__ void start(Wgmma& wgmma, Accumulators& acc, int stage, int k_block, int m,
                        bool add) const {
    const int first = stage * Pipe::kStageRows + k_block * Pipe::kKBlockRows;
    const hopper::Swizzled<kTransposed> b{stages_.from_row(first + Pipe::kRows + 64 * m).start};
    wgmma.start(acc, b.or_core_matrices(params_.desc.shuffled), stages_.from_row(first), add);
  }

  template <class T>
  __device__ void mainloop(PipelineState& stage) {
    hopper::Wgmma<T, kTransposed> wgmma;
    for_each_stage(stage, [&](auto k_blocks) {
      TILEMOE_UNROLL
      for (int i = 0; i < k_blocks * kM; ++i)
        start(wgmma, acc_[i % kM], stage.index, i / kM, i % kM, true);
      TILEMOE_UNROLL
      for (auto& part : acc_) wgmma.template wait<0>(part);
    });
  }

  // In 8 bits each k-block has accumulators of its own, which are scaled and promoted to acc_.
  template <class T>
  __device__ void scaled_mainloop(PipelineState& stage) {
    hopper::Wgmma<T> wgmma;
    matrix::AccumulatorOf<T> partial[kDepth][1][kAccumulators] = {};
    for_each_stage(stage, [&](auto k_blocks) {
      float factors[kDepth][kAccumulators / 2];  // A pair of B rows has the same.
      TILEMOE_UNROLL
      for (int k = 0; k < k_blocks; ++k) start(wgmma, partial[k], stage.index, k, 0, false);
      TILEMOE_UNROLL
      for (int k = 0; k < k_blocks; ++k) {
        const float* scales = pipeline_.scales(stage.index, k);
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators / 2; ++i) {
          factors[k][i] =
              scales[matrix::column(i / 2 * 4 + i % 2)] * scales[Pipe::kRows + wave::index()];
        }
      }
      TILEMOE_UNROLL
      for (int k = 0; k < k_blocks; ++k) wgmma.template wait<0>(partial[k]);
      TILEMOE_UNROLL
      for (int j = 0; j < k_blocks * kAccumulators; ++j) {
        const int k = j / kAccumulators;
        const int i = j % kAccumulators;
        acc_[0][0][i] = fmaf(static_cast<float>(partial[k][0][i]), factors[k][i / 4 * 2 + i % 2],
                             acc_[0][0][i]);
      }
    });
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const hopper::Swizzled<> stages_{uniform(Pipe::operand(0).start)};
  int turn_ = 0;  // Which buffer the epilogue takes, and the phase of the consumers' barrier.
  float acc_[kM][1][kAccumulators] = {};
};

}  // namespace tilemoe::gemm
