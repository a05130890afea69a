// The two consumer warpgroups for large batches. Each has 64 routes by all 256 B rows.
#pragma once

#include "op_kernel/gemm/sm90/deferred_rows.h"
#include "op_kernel/gemm/sm90/epilogue_wide.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

// `Scaled` is the operands' 8-bit type, or void for both 16-bit types. In 8 bits the mainloop
// leaves so few registers that each GEMM has kernels of its own: the first activates and quantises
// h, and the second, whose Extras have no activation, does neither.
template <class Scaled, Extras kExtras, bool kTransposedB = false>
class WideConsumer : WideLayout {
 public:
  static constexpr bool kTransposed = kTransposedB;
  static constexpr Registers kRegisters{.at_launch = 168, .producer = 56, .consumer = 224};
  using Pipe = Pipeline<kHopperWide>;

  __device__ WideConsumer(const KernelArgs& args, const GemmParams& params, const Pipe& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  __device__ void consume(int rows, const PipelineState& slot, PipelineState& stage) {
    const bool idle = warpgroup_row_ >= rows;
    const bool too_short = !kScaled && params_.k_blocks < Deferred::kPieces;
    if (idle || too_short || !aligned_) [[unlikely]]
      deferred_.flush(aligned_);
    if (idle) {
      if (uniform(int{pipeline_.work(slot.index).has_stages()}) != 0)
        pipeline_.skip_stages(params_.k_blocks, stage);
      pipeline_.prepared(slot.index).wait(slot.phase);
      return;
    }
    Accumulators acc = {};
    if constexpr (kScaled) {
      first_scaled_k_block(acc, stage);
      if (params_.k_blocks > 1) scaled_mainloop(acc, stage);
    } else if (params_.desc.b.format.dtype == DType::kBFloat16) {
      mainloop<BFloat16>(acc, stage);
    } else {
      mainloop<Half>(acc, stage);
    }
    pipeline_.prepared(slot.index).wait(slot.phase);
    deferred_ = finish(acc, slot.index);
    if (!kQuantises && params_.slabs) deferred_.flush(/*aligned=*/true);
  }

  __device__ void flush() { deferred_.flush(aligned_); }

 private:
  static constexpr bool kScaled = !std::is_void_v<Scaled>;
  static constexpr bool kQuantises = kScaled && activates(kExtras);

  // In 8 bits only the first k-block leaves registers for rows, and it hides the stores of a half.
  using Deferred = DeferredRows<kScaled ? 1 : 2>;
  using Accumulators = float[2][kAccumulators];

  __device__ void await(const PipelineState& stage) const {
    pipeline_.full(stage.index).wait(stage.phase);
    hopper::acquire_for_wgmma();
  }

  __device__ hopper::Swizzled<kTransposed> as_b(hopper::Swizzled<kTransposed> rows) const {
    return rows.or_core_matrices(!is_plain(kExtras) && params_.desc.shuffled);
  }

  // The epilogue. Returns what it has yet to store.
  __device__ Deferred finish(Accumulators& acc, int slot) const {
    const EpilogueParams loaded = pipeline_.epilogue_params(args_, params_, slot);
    const int column = pipeline_.work(slot).column;
    WideEpilogue epilogue(params_, loaded, column, acc);
    if (kTransposed && params_.desc.gate == Gate::kInterleaved) epilogue.part_gates_from_ups();
    Deferred rows;
    epilogue.apply<kExtras>([&](int half, float(&values)[kAccumulators]) {
      const int first = column + half * kHalf;
      if constexpr (kQuantises) {
        epilogue.store_quantised<Scaled>(values, first);
      } else if constexpr (kScaled) {
        rows.flush(aligned_);
        rows.add(params_, loaded, 0, first, values);
      } else {
        rows.add(params_, loaded, half, first, values);
      }
    });
    return rows;
  }

  // One k-block's wgmmas are always in flight, so a stage is released one k-block late.
  template <class T>
  __device__ void mainloop(Accumulators& acc, PipelineState& stage) {
    hopper::Wgmma<T, false, kTransposed> wgmma;
    int in_flight = 0;
    for (const int k_block : one_by_one(uniform(params_.k_blocks))) {
      await(stage);
      wgmma.start(acc, Pipe::operand(stage.index, warpgroup_row_),
                  as_b(Pipe::operand<kTransposed>(stage.index, Pipe::kRows)), true);
      wgmma.template wait<1>(acc);
      if (k_block > 0) Pipe::arrive_as_warp(pipeline_.empty(in_flight));
      if (k_block < Deferred::kPieces) deferred_.store(k_block);
      in_flight = stage.index;
      stage.advance();
    }
    wgmma.template wait<0>(acc);
    Pipe::arrive_as_warp(pipeline_.empty(in_flight));
  }

  // A k-block's scales for a thread's two rows of A, and for the two spans of one half of B.
  struct Scales {
    struct alignas(8) Spans {
      float values[2];
    };
    float rows[2];
    Spans spans;

    __device__ float factor(int accumulator) const {
      return rows[accumulator / 2 % 2] * spans.values[accumulator / (kAccumulators / 2)];
    }
  };

  __device__ Scales scales_of(int stage, int own_row, int half) const {
    const float* scales = pipeline_.scales(stage);
    return {{scales[own_row], scales[own_row + matrix::kRows / 2]},
            reinterpret_cast<const typename Scales::Spans*>(scales + Pipe::kRows)[half]};
  }

  // The first k-block of 8 bits has nothing to be added to, so it is scaled where it lies. That
  // leaves the registers of `partial` to the previous tile's rows.
  __device__ void first_scaled_k_block(Accumulators& acc, PipelineState& stage) {
    hopper::Wgmma<Scaled> wgmma;
    matrix::AccumulatorOf<Scaled> first[2][kAccumulators] = {};
    await(stage);
    wgmma.start(first, Pipe::operand(stage.index, warpgroup_row_),
                as_b(Pipe::operand(stage.index, Pipe::kRows)), false);
    TILEMOE_UNROLL
    for (int piece = 0; piece < Deferred::kPieces; ++piece) deferred_.store(piece);
    const Scales scales[] = {scales_of(stage.index, row(0), 0), scales_of(stage.index, row(0), 1)};
    wgmma.template wait<0>(first);
    Pipe::arrive_as_warp(pipeline_.empty(stage.index));
    stage.advance();
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kAccumulators; ++i) {
      const int half = i / kAccumulators;
      const int at = i % kAccumulators;
      acc[half][at] = fmaf(static_cast<float>(first[half][at]), scales[half].factor(at), 0);
    }
  }

  // The others, with promotion: each k-block gets accumulators of its own, which are scaled and
  // added to acc. There are registers for those of one half at a time. While one warpgroup
  // promotes, the other has the tensor cores; all its other work lies between a wgmma's start and
  // the wait for it.
  __device__ void scaled_mainloop(Accumulators& acc, PipelineState& stage) const {
    static_assert(config_of(kHopperWide).max_stages > 1,
                  "it waits for the next stage before it releases this one");
    hopper::Wgmma<Scaled> wgmma;
    const int k_blocks = uniform(params_.k_blocks);
    // The shuffle keeps the compiler from rematerialising the row in every k-block.
    const int own_row = wave::shuffle(row(0), wave::lane());
    matrix::AccumulatorOf<Scaled> partial[1][kAccumulators] = {};
    Scales next;
    const auto await_stage = [&] {
      await(stage);
      next = scales_of(stage.index, own_row, 0);
    };
    await_stage();
    const hopper::Swizzled<> first_stage{uniform(Pipe::operand(0).start)};
    hopper::Swizzled<> operands = first_stage.from_row(stage.index * Pipe::kStageRows);
    for (const int k_block : Stride<int>{1, k_blocks, 1}) {
      const int current = stage.index;
      TILEMOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        wgmma.start(partial, operands.from_row(warpgroup_row_),
                    as_b(operands.from_row(Pipe::kRows + half * kHalf)), false);
        float factors[2][2];  // By span of B rows, and by row.
        TILEMOE_UNROLL
        for (int i = 0; i < 4; ++i)
          factors[i / 2][i % 2] = next.rows[i % 2] * next.spans.values[i / 2];
        if (half == 0) {
          next = scales_of(current, own_row, 1);
        } else {
          stage.advance();
          operands = stage.index == 0 ? first_stage : operands.from_row(Pipe::kStageRows);
          if (k_block + 1 < k_blocks) await_stage();
        }
        wgmma.template wait<0>(partial);
        if (half == 1) Pipe::arrive_as_warp(pipeline_.empty(current));
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators; ++i) {
          acc[half][i] = fmaf(static_cast<float>(partial[0][i]),
                              factors[i / (kAccumulators / 2)][i / 2 % 2], acc[half][i]);
        }
      }
    }
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const int warpgroup_row_ = uniform(block::thread() / hopper::kWarpgroupThreads * 64);
  const bool aligned_ =
      uniform(static_cast<uint32_t>(args_.rows(params_.d.values).alignment())) % sizeof(Word) == 0;
  Deferred deferred_;
};

}  // namespace tilemoe::gemm
