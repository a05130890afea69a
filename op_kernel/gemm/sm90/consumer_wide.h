// The two consumer warpgroups for large batches. Each has 64 routes by all 256 B rows, so a
// thread's accumulators hold both the gate and the up of its columns, and the epilogue stays in
// registers.
#pragma once

#include "op_kernel/gemm/activation.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

template <bool kScaled>
class WideConsumer {
 public:
  using Pipe = Pipeline<kHopperWide>;

  __device__ WideConsumer(const GemmParams& params, const Pipe& pipeline, int rows)
      : params_(params), pipeline_(pipeline), idle_(warpgroup_row_ >= rows) {}

  __device__ void accumulate(PipelineState& stage) {
    if (idle_) {
      skip_stages(stage);
    } else if constexpr (kScaled) {
      scaled_mainloop(stage);
    } else if (params_.desc.b.format.dtype == DType::kBFloat16) {
      mainloop<BFloat16>(stage);
    } else {
      mainloop<Half>(stage);
    }
  }

  __device__ void store(const EpilogueParams& epilogue_params, int slot) {
    if (!idle_) epilogue(epilogue_params, pipeline_.work(slot).column);
  }

 private:
  // A half of the B rows is the gates, the ups, or 128 columns that have no gate. In wgmma's
  // accumulator layout a thread has two rows of D. Of each eight columns it holds two neighbours in
  // its first row, and then the same two in its second.
  static constexpr int kHalf = Pipe::kBRows / 2;
  static constexpr int kAccumulators = kHalf / 2;  // In a thread, for a half.
  static constexpr int kStageRows = Pipe::kRows + Pipe::kBRows;

  // The thread's first or second row in the tile.
  __device__ static int row(int second) {
    return wave::index() * matrix::kRows + matrix::row(2 * second);
  }

  // A warpgroup that has no routes only releases the stages, and leaves the tensor cores to the
  // other.
  __device__ void skip_stages(PipelineState& stage) const {
    for ([[maybe_unused]] const int k_block : one_by_one(params_.k_blocks)) {
      pipeline_.full(stage.index).wait(stage.phase);
      Pipe::arrive_as_warp(pipeline_.empty(stage.index));
      stage.advance();
    }
  }

  // One k-block's wgmmas are always in flight, so a stage is released one k-block late.
  template <class T>
  __device__ void mainloop(PipelineState& stage) {
    hopper::Wgmma<T> wgmma;
    int previous = 0;
    for (const int k_block : one_by_one(params_.k_blocks)) {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::fence_async_proxy();
      wgmma.start(acc_, Pipe::operand(stage.index, warpgroup_row_),
                  Pipe::operand(stage.index, Pipe::kRows), true);
      wgmma.template wait<1>(acc_);
      if (k_block > 0) Pipe::arrive_as_warp(pipeline_.empty(previous));
      previous = stage.index;
      stage.advance();
    }
    wgmma.template wait<0>(acc_);
    Pipe::arrive_as_warp(pipeline_.empty(previous));
  }

  // A k-block's scales for a thread's two rows of A, and for the two spans of one half of B.
  struct Scales {
    struct alignas(8) Spans {
      float values[2];
    };
    float rows[2];
    Spans spans;
  };

  __device__ Scales scales_of(int stage, int own_row, int half) const {
    const float* scales = pipeline_.scales(stage);
    return {{scales[own_row], scales[own_row + matrix::kRows / 2]},
            reinterpret_cast<const typename Scales::Spans*>(scales + Pipe::kRows)[half]};
  }

  // fp8 with promotion: each k-block gets accumulators of its own, which are scaled and added to
  // acc_. There are registers for those of one half at a time. While one warpgroup promotes, the
  // other has the tensor cores; all its other work lies between a wgmma's start and the wait for
  // it.
  __device__ void scaled_mainloop(PipelineState& stage) {
    static_assert(config_of(kHopperWide).max_stages > 1,
                  "it waits for the next stage before it releases this one");
    hopper::Wgmma<Float8Fn> wgmma;
    const int k_blocks = uniform(params_.k_blocks);
    // The shuffle keeps the compiler from rematerialising the row in every k-block.
    const int own_row = wave::shuffle(row(0), wave::lane());
    float partial[1][kAccumulators] = {};
    Scales next;
    const auto await_stage = [&] {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::fence_async_proxy();
      next = scales_of(stage.index, own_row, 0);
    };
    await_stage();
    const hopper::Swizzled first_stage = uniform(Pipe::operand(0));
    hopper::Swizzled operands = first_stage.from_row(stage.index * kStageRows);
    for (const int k_block : one_by_one(k_blocks)) {
      const int current = stage.index;
      TILEMOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        wgmma.start(partial, operands.from_row(warpgroup_row_),
                    operands.from_row(Pipe::kRows + half * kHalf), false);
        float factors[2][2];  // By span of B rows, and by row.
        TILEMOE_UNROLL
        for (int i = 0; i < 4; ++i)
          factors[i / 2][i % 2] = next.rows[i % 2] * next.spans.values[i / 2];
        if (half == 0) {
          next = scales_of(current, own_row, 1);
        } else {
          stage.advance();
          operands = stage.index == 0 ? first_stage : operands.from_row(kStageRows);
          if (k_block + 1 < k_blocks) await_stage();
        }
        wgmma.template wait<0>(partial);
        if (half == 1) Pipe::arrive_as_warp(pipeline_.empty(current));
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators; ++i) {
          acc_[half][i] =
              fmaf(partial[0][i], factors[i / (kAccumulators / 2)][i / 2 % 2], acc_[half][i]);
        }
      }
    }
  }

  __device__ void epilogue(const EpilogueParams& loaded, int column) {
    const GemmDesc& desc = params_.desc;
    if (loaded.affine()) {
      transform([&](float value, int /*second*/, int b_row) {
        return fmaf(value, loaded.factors()[b_row], loaded.biases()[b_row]);
      });
    }
    if (desc.weighted) {
      const float weights[] = {loaded.row(row(0)).weight, loaded.row(row(1)).weight};
      transform([&](float value, int second, int /*b_row*/) { return value * weights[second]; });
    }
    // Hopper's keys take only gated experts, so a GEMM that has no gate has no activation either.
    const bool gated = desc.gate != Gate::kNone;
    if (gated) activate(desc.activation, acc_[0], acc_[1]);
    if (kScaled && params_.d.format.scaled()) return store_quantised(loaded, column);
    for (const int half : one_by_one(gated ? 1 : 2)) {
      store_sixteen_bits(loaded, column + half * kHalf);
      TILEMOE_UNROLL
      for (int i = 0; i < kAccumulators; ++i) acc_[0][i] = acc_[1][i];
    }
  }

  // Replaces each accumulator by `change(value, whether it is in the second row, its B row)`.
  template <class Change>
  __device__ void transform(Change change) {
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kAccumulators; ++i) {
      float& value = acc_[i / kAccumulators][i % kAccumulators];
      value = change(value, i / 2 % 2, matrix::column(i));
    }
  }

  // A 4 × 4 transpose of 32-bit parts, by shuffles among the four lanes that share a row of D.
  // Before it a lane has two columns of each of four vectors, as wgmma leaves them. After it the
  // lane has all eight columns of one, and can store them with one instruction.
  __device__ static void transpose(Word& word) {
    TILEMOE_UNROLL
    for (int distance = 1; distance <= 2; distance *= 2) {
      const bool upper = (wave::lane() & distance) != 0;
      TILEMOE_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        uint32_t& low = word.parts[pair * (3 - distance)];
        uint32_t& high = word.parts[pair * (3 - distance) + distance];
        const uint32_t received = wave::shuffle(upper ? low : high, wave::lane() ^ distance);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
  }

  // The first column of the vector that a lane has after the half's i-th transpose.
  __device__ static int vector_column(int i) { return (4 * i + wave::lane() % 4) * kVector; }

  // Stores acc_[0] from column `first` on. No branch comes between a row's transposes, so that
  // their shuffles overlap.
  __device__ void store_sixteen_bits(const EpilogueParams& loaded, int first) const {
    constexpr int kWords = kAccumulators / 16;
    const int columns = params_.desc.n - first;
    TILEMOE_UNROLL
    for (int second = 0; second < 2; ++second) {
      Word words[kWords];
      const auto pack = [&](auto type) {
        TILEMOE_UNROLL
        for (int i = 0; i < 4 * kWords; ++i) {
          const float* pair = &acc_[0][4 * i + 2 * second];
          words[i / 4].parts[i % 4] = pack_pair<decltype(type)>(pair[0], pair[1]);
        }
      };
      params_.d.format.dtype == DType::kFloat16 ? pack(Half{}) : pack(BFloat16{});
      TILEMOE_UNROLL
      for (Word& word : words) transpose(word);

      auto* out = reinterpret_cast<uint16_t*>(loaded.row(row(second)).values);
      const auto write = [&](auto write_one) {
        TILEMOE_UNROLL
        for (int i = 0; i < kWords; ++i) {
          if (vector_column(i) < columns)
            write_one(as_global(out) + first + vector_column(i), words[i]);
        }
      };
      if (out == nullptr) continue;
      if (reinterpret_cast<uintptr_t>(out) % sizeof(Word) == 0) {
        write([](uint16_t* to, const Word& word) { *reinterpret_cast<Word*>(to) = word; });
      } else {
        write([](uint16_t* to, const Word& word) { write_word(to, kVector, word); });
      }
    }
  }

  // Stores acc_[0] in fp8. Its 128 columns share one scale, which the four lanes of a row find
  // together. Only h is stored so, whose rows are aligned.
  __device__ void store_quantised(const EpilogueParams& loaded, int first) {
    const int columns = params_.desc.n - first;
    float(&values)[kAccumulators] = acc_[0];
    TILEMOE_UNROLL
    for (int second = 0; second < 2; ++second) {
      float peak = 0;
      TILEMOE_UNROLL
      for (int vector = 0; vector < kAccumulators / 4; ++vector) {
        const float* pair = &values[4 * vector + 2 * second];
        if (vector * kVector < columns) peak = fmaxf(peak, fmaxf(fabsf(pair[0]), fabsf(pair[1])));
      }
      const float scale = scale_for(team_peak<4>(peak), DType::kFloat8E4M3Fn);
      const float reciprocal = fast_reciprocal(scale);
      TILEMOE_UNROLL
      for (int i = 0; i < kAccumulators / 2; ++i) {
        float& value = values[i / 2 * 4 + 2 * second + i % 2];
        value = divide(value, scale, reciprocal);
      }
      const OutputRow& out = loaded.row(row(second));
      if (out.values != nullptr && wave::lane() % 4 == 0)
        as_global(out.scales)[first / kGroupColumns] = scale;
    }

    // One transpose serves both rows: each of its parts has two bytes of the first and of the
    // second.
    TILEMOE_UNROLL
    for (int i = 0; i < kAccumulators / 16; ++i) {
      Word word;
      TILEMOE_UNROLL
      for (int part = 0; part < 4; ++part) {
        const float* quad = &values[16 * i + 4 * part];
        word.parts[part] = pack_quad<Float8Fn>(quad[0], quad[1], quad[2], quad[3]);
      }
      transpose(word);
      TILEMOE_UNROLL
      for (int second = 0; second < 2; ++second) {
        uint64_t bytes = 0;
        TILEMOE_UNROLL
        for (int part = 0; part < 4; ++part)
          bytes |= uint64_t{word.parts[part] >> 16 * second & 0xffff} << 16 * part;
        std::byte* out = loaded.row(row(second)).values;
        if (out != nullptr && vector_column(i) < columns)
          *as_global(reinterpret_cast<uint64_t*>(out + first + vector_column(i))) = bytes;
      }
    }
  }

  const GemmParams& params_;
  const Pipe& pipeline_;
  const int warpgroup_row_ = uniform(block::thread() / hopper::kWarpgroupThreads * 64);
  const bool idle_;
  float acc_[2][kAccumulators] = {};
};

}  // namespace tilemoe::gemm
