// Hopper's tile for large batches. Each of two teams has 64 routes by all 256 channels, so a thread
// holds both the gate and the up of its columns, and the epilogue stays in registers.
#pragma once

#include "op_kernel/gemm/activation.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::experts {

// 8 bits and 16 have a kernel each. In one, the compiler would move the sums between registers.
template <bool kScaled>
class WideConsumer {
 public:
  using Pipe = Pipeline<kHopperWide>;

  __device__ WideConsumer(const GemmParams& params, const Pipe& pipeline, int rows)
      : params_(params), pipeline_(pipeline), idle_(warpgroup_row_ >= rows) {}

  __device__ void accumulate(PipelineState& stage) {
    if (idle_) {
      stand_by(stage);
    } else if constexpr (kScaled) {
      multiply_scaled(stage);
    } else if (params_.desc.weights.dtype == DType::kBFloat16) {
      multiply<BFloat16>(stage);
    } else {
      multiply<Half>(stage);
    }
  }

  __device__ void write(const EpilogueParams& epilogue_params, int set) {
    if (!idle_) finish(epilogue_params, pipeline_.work(set).column);
  }

 private:
  // A half of the channels is the gates, the ups, or 128 columns that have no gate. Of each eight,
  // a thread has two neighbours in its first row, and then the same two in its second.
  static constexpr int kHalf = Pipe::kBRows / 2;
  static constexpr int kAccumulators = kHalf / 2;
  static constexpr int kStageRows = Pipe::kRows + Pipe::kBRows;

  __device__ static int row(int second) {
    return wave::index() * matrix::kRows + matrix::row(2 * second);
  }

  // A team that has no routes leaves the matrix units to the other.
  __device__ void stand_by(PipelineState& stage) const {
    for ([[maybe_unused]] const int k_block : one_by_one(params_.k_blocks)) {
      pipeline_.full(stage.index).wait(stage.phase);
      Pipe::leave(pipeline_.empty(stage.index));
      stage.advance();
    }
  }

  // One step's products are always under way, so a stage is given up a step late.
  template <class T>
  __device__ void multiply(PipelineState& stage) {
    hopper::Wgmma<T> wgmma;
    int previous = 0;
    for (const int k_block : one_by_one(params_.k_blocks)) {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::fence_async_proxy();
      wgmma.start(acc_, Pipe::operand(stage.index, warpgroup_row_),
                  Pipe::operand(stage.index, Pipe::kRows), true);
      wgmma.template wait<1>(acc_);
      if (k_block > 0) Pipe::leave(pipeline_.empty(previous));
      previous = stage.index;
      stage.advance();
    }
    wgmma.template wait<0>(acc_);
    Pipe::leave(pipeline_.empty(previous));
  }

  // What a thread needs of a step's scales for one half.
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

  // Registers hold a step's own sums for one half. While one team scales them, the other
  // multiplies. All else that a team does lies between the start of a product and the wait for it.
  __device__ void multiply_scaled(PipelineState& stage) {
    static_assert(shape_of(kHopperWide).most_stages > 1,
                  "it enters a stage before leaving the last");
    hopper::Wgmma<Float8Fn> wgmma;
    const int k_blocks = uniform(params_.k_blocks);
    const int own_row = wave::shuffle(row(0), wave::lane());  // Or each step would work it out.
    float partial[1][kAccumulators] = {};
    Scales next;
    const auto enter = [&] {
      pipeline_.full(stage.index).wait(stage.phase);
      hopper::fence_async_proxy();
      next = scales_of(stage.index, own_row, 0);
    };
    enter();
    const hopper::Swizzled mainloop = uniform(Pipe::operand(0));
    hopper::Swizzled operands = mainloop.from_row(stage.index * kStageRows);
    for (const int k_block : one_by_one(k_blocks)) {
      const int place = stage.index;
      TILEMOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        wgmma.start(partial, operands.from_row(warpgroup_row_),
                    operands.from_row(Pipe::kRows + half * kHalf), false);
        float factors[2][2];  // By span of channels, and by row.
        TILEMOE_UNROLL
        for (int i = 0; i < 4; ++i)
          factors[i / 2][i % 2] = next.rows[i % 2] * next.spans.values[i / 2];
        if (half == 0) {
          next = scales_of(place, own_row, 1);
        } else {
          stage.advance();
          operands = stage.index == 0 ? mainloop : operands.from_row(kStageRows);
          if (k_block + 1 < k_blocks) enter();
        }
        wgmma.template wait<0>(partial);
        if (half == 1) Pipe::leave(pipeline_.empty(place));
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators; ++i)
          acc_[half][i] =
              fmaf(partial[0][i], factors[i / (kAccumulators / 2)][i / 2 % 2], acc_[half][i]);
      }
    }
  }

  __device__ void finish(const EpilogueParams& epilogue_params, int column) {
    const GemmDesc& desc = params_.desc;
    if (epilogue_params.affine()) {
      each_sum([&](float sum, int /*second*/, int b_row) {
        return fmaf(sum, epilogue_params.factors()[b_row], epilogue_params.biases()[b_row]);
      });
    }
    if (desc.weighted) {
      const float weights[] = {epilogue_params.row(row(0)).weight,
                               epilogue_params.row(row(1)).weight};
      each_sum([&](float sum, int second, int /*b_row*/) { return sum * weights[second]; });
    }
    // These keys are for gated experts, so the first product has a gate and the second no
    // activation.
    const bool gated = desc.gate != Gate::kNone;
    if (gated) activate(desc.activation, acc_[0], acc_[1]);
    if (kScaled && params_.out.values.itemsize == 1)
      return write_eight_bits(epilogue_params, column);
    for (const int half : one_by_one(gated ? 1 : 2)) {
      write_sixteen_bits(epilogue_params, column + half * kHalf);
      TILEMOE_UNROLL
      for (int i = 0; i < kAccumulators; ++i) acc_[0][i] = acc_[1][i];
    }
  }

  template <class Change>
  __device__ void each_sum(Change change) {
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kAccumulators; ++i) {
      float& sum = acc_[i / kAccumulators][i % kAccumulators];
      sum = change(sum, i / 2 % 2, matrix::column(i));
    }
  }

  // Part p of lane q of each four becomes part q of lane p. A lane that had a little of four
  // vectors then has all of one.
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

  // The first column of the vector that a lane has after transposing the `four`-th four vectors.
  __device__ static int vector_column(int four) { return (4 * four + wave::lane() % 4) * kVector; }

  // No branch comes between the words of a row, so that their shuffles overlap.
  __device__ void write_sixteen_bits(const EpilogueParams& epilogue_params, int first) const {
    constexpr int kWords = kAccumulators / 16;
    const int columns = params_.desc.columns - first;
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
      params_.out.values.dtype == DType::kFloat16 ? pack(Half{}) : pack(BFloat16{});
      TILEMOE_UNROLL
      for (Word& word : words) transpose(word);

      auto* out = reinterpret_cast<uint16_t*>(epilogue_params.row(row(second)).out);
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

  // The tile's columns are one group, which a row's four lanes hold. This is h, whose rows are
  // aligned.
  __device__ void write_eight_bits(const EpilogueParams& epilogue_params, int first) {
    const int columns = params_.desc.columns - first;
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
      const RowEntry& entry = epilogue_params.row(row(second));
      if (entry.out != nullptr && wave::lane() % 4 == 0)
        as_global(entry.out_scales)[first / kGroupColumns] = scale;
    }

    // A part has two bytes of each of the two rows.
    TILEMOE_UNROLL
    for (int four = 0; four < kAccumulators / 16; ++four) {
      Word word;
      TILEMOE_UNROLL
      for (int part = 0; part < 4; ++part) {
        const float* quad = &values[16 * four + 4 * part];
        word.parts[part] = pack_quad<Float8Fn>(quad[0], quad[1], quad[2], quad[3]);
      }
      transpose(word);
      TILEMOE_UNROLL
      for (int second = 0; second < 2; ++second) {
        uint64_t bytes = 0;
        TILEMOE_UNROLL
        for (int part = 0; part < 4; ++part)
          bytes |= uint64_t{word.parts[part] >> 16 * second & 0xffff} << 16 * part;
        std::byte* out = epilogue_params.row(row(second)).out;
        if (out != nullptr && vector_column(four) < columns)
          *as_global(reinterpret_cast<uint64_t*>(out + first + vector_column(four))) = bytes;
      }
    }
  }

  const GemmParams& params_;
  const Pipe& pipeline_;
  const int warpgroup_row_ = uniform(block::thread() / hopper::kWarpgroupThreads * 64);
  const bool idle_;
  float acc_[2][kAccumulators] = {};
};

}  // namespace tilemoe::experts
