// The wide consumers' epilogue. A thread's accumulators hold both the gate and the up of its
// columns, so all arithmetic stays in registers.
#pragma once

#include "op_kernel/gemm/activation_backward.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/deferred_rows.h"

namespace tilemoe::gemm {

// What a kernel's epilogue can do. It is unrolled, and the jumps over options that a call does not
// use miss the instruction cache in every tile. So the usual case has kernels of its own.
enum class Extras {
  kNone,
  kSwiglu,        // SiLU if there is a gate, and nothing else.
  kSavingSwiglu,  // The same, and it saves z.
  kScales,        // B's scales by row, biases and the route's weight. The weights may be shuffled.
  kAll,           // Those, any activation, and smoothing.
  kSaving,        // All but smoothing, and it saves z.
};

constexpr bool is_plain(Extras extras) { return extras <= Extras::kSavingSwiglu; }
constexpr bool activates(Extras extras) {
  return extras != Extras::kNone && extras != Extras::kScales;
}

class WideEpilogue : WideLayout {
 public:
  __device__ WideEpilogue(const GemmParams& params, const EpilogueParams& loaded, int column,
                          float (&acc)[2][kAccumulators])
      : params_(params), loaded_(loaded), column_(column), acc_(acc) {}

  // For B rows that alternate between gates and ups: moves the accumulators to where they would
  // otherwise be. Of each eight columns, lane q of four has q and 4 + q, and needs 2q and 2q + 1.
  __device__ void part_gates_from_ups() {
    const int quad = wave::lane() & ~3;
    const bool odd = (wave::lane() & 1) != 0;
    const bool upper = (wave::lane() & 2) != 0;
    const int source = quad + (odd ? 2 : 0) + (upper ? 1 : 0);
    float parted[2][kAccumulators];
    TILEMOE_UNROLL
    for (int i = 0; i < kAccumulators; ++i) {
      const int up = i % 2;
      const int to = i - up;
      const int from = 2 * i - i % 4;
      const float low = acc_[from / kAccumulators][from % kAccumulators];
      const float high = acc_[from / kAccumulators][from % kAccumulators + 4];
      const float first = wave::shuffle(odd ? high : low, source);
      const float second = wave::shuffle(odd ? low : high, source ^ 1);
      parted[up][to] = upper ? second : first;
      parted[up][to + 1] = upper ? first : second;
    }
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kAccumulators; ++i)
      acc_[i / kAccumulators][i % kAccumulators] = parted[i / kAccumulators][i % kAccumulators];
  }

  // Applies scales, biases and the activation, and calls `use(half, values)` for each half of D's
  // columns: the one that a gate leaves, or else both.
  template <Extras kExtras, class Use>
  __device__ void apply(Use use) {
    const GemmDesc& desc = params_.desc;
    constexpr bool kAnyActivation = kExtras == Extras::kAll || kExtras == Extras::kSaving;
    if constexpr (!is_plain(kExtras)) scale();
    if constexpr (kExtras == Extras::kSaving) save_z(Clamps(desc.activation));
    if constexpr (kExtras == Extras::kSavingSwiglu) save_z(Clamps({Function::kSilu}));
    if constexpr (!is_plain(kExtras)) weigh();
    const auto smooth_and_use = [&](int half) {
      if (kExtras == Extras::kAll && loaded_.smoothed()) [[unlikely]] {
        TILEMOE_UNROLL
        for (int i = 0; i < kAccumulators; ++i)
          acc_[half][i] *= loaded_.smooth()[half * kHalf + matrix::column(i)];
      }
      use(half, acc_[half]);
    };
    if (activates(kExtras) && desc.gate != Gate::kNone) {
      activate(kAnyActivation ? desc.activation : Activation{Function::kSilu}, acc_[0], acc_[1]);
      return smooth_and_use(0);
    }
    TILEMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (kAnyActivation) activate(desc.activation, acc_[half]);
      smooth_and_use(half);
    }
  }

  // Stores a half in 8 bits, from column `first` on. Only h is stored so, whose rows are aligned.
  // Its 128 columns share one scale, which the four lanes of a row find
  // together.
  template <class T>
  __device__ void store_quantised(float (&values)[kAccumulators], int first) const {
    const int columns = params_.desc.n - first;
    if (columns <= 0) return;
    TILEMOE_UNROLL
    for (int second = 0; second < 2; ++second) {
      float peak = 0;
      TILEMOE_UNROLL
      for (int vector = 0; vector < kAccumulators / 4; ++vector) {
        const float* pair = &values[4 * vector + 2 * second];
        if (vector * kVector < columns) peak = fmaxf(peak, fmaxf(fabsf(pair[0]), fabsf(pair[1])));
      }
      const float scale = scale_for<T>(team_peak<4>(peak));
      const float reciprocal = fast_reciprocal(scale);
      TILEMOE_UNROLL
      for (int i = 0; i < kAccumulators / 2; ++i) {
        float& value = values[i / 2 * 4 + 2 * second + i % 2];
        value = divide(value, scale, reciprocal);
      }
      const OutputRow& out = loaded_.row(row(second));
      if (out.values != nullptr && wave::lane() % 4 == 0)
        as_global(out.scales)[first / kGroupColumns * params_.d.scales.strides.column] = scale;
    }

    // One transpose serves both rows: each of its parts has two bytes of the first and of the
    // second.
    TILEMOE_UNROLL
    for (int i = 0; i < kAccumulators / 16; ++i) {
      Word word;
      TILEMOE_UNROLL
      for (int part = 0; part < 4; ++part) {
        const float* quad = &values[16 * i + 4 * part];
        word.parts[part] = pack_quad<T>(quad[0], quad[1], quad[2], quad[3]);
      }
      transpose(word);
      TILEMOE_UNROLL
      for (int second = 0; second < 2; ++second) {
        uint64_t bytes = 0;
        TILEMOE_UNROLL
        for (int part = 0; part < 4; ++part)
          bytes |= uint64_t{word.parts[part] >> 16 * second & 0xffff} << 16 * part;
        std::byte* out = loaded_.row(row(second)).values;
        if (out != nullptr && vector_column(i) < columns)
          *as_global(reinterpret_cast<uint64_t*>(out + first + vector_column(i))) = bytes;
      }
    }
  }

 private:
  __device__ void scale() {
    if (loaded_.affine()) [[unlikely]] {
      transform([&](float value, int /*second*/, int b_row) {
        return fmaf(value, loaded_.factors()[b_row], loaded_.biases()[b_row]);
      });
    }
  }

  // Stores the accumulators as tiling/experts/training.h describes z, a half at a time.
  __device__ void save_z(const Clamps& clamps) const {
    const GemmDesc& desc = params_.desc;
    const bool gated = desc.gate != Gate::kNone;
    const OutputRow* rows[] = {&loaded_.row(row(0)), &loaded_.row(row(1))};
    const uintptr_t starts =
        reinterpret_cast<uintptr_t>(rows[0]->scales) | reinterpret_cast<uintptr_t>(rows[1]->scales);
    const bool aligned = wave::all(starts % sizeof(Word) == 0);
    TILEMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int skipped = gated ? half * desc.n : 0;
      DeferredRows<1> z;
      z.add(
          [&](int second) {
            auto* start = reinterpret_cast<uint16_t*>(rows[second]->scales);
            return start == nullptr ? start : start + skipped;
          },
          desc.n, params_.d.format.dtype, 0, column_ + (gated ? 0 : half * kHalf), acc_[half]);
      if (clamps.any()) [[unlikely]] {
        z.revise([&](int i, uint32_t pair) {
          const float weight = desc.weighted ? rows[i / 2 % 2]->weight : 1;
          return clamps.mended(params_.d.format.dtype, half == 1, pair, acc_[half][i],
                               acc_[half][i + 1], weight);
        });
      }
      z.flush(aligned);
    }
  }

  __device__ void weigh() {
    if (params_.desc.weighted) [[unlikely]] {
      const float weights[] = {loaded_.row(row(0)).weight, loaded_.row(row(1)).weight};
      transform([&](float value, int second, int /*b_row*/) { return value * weights[second]; });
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

  const GemmParams& params_;
  const EpilogueParams& loaded_;
  const int column_;  // The tile's first.
  float (&acc_)[2][kAccumulators];
};

}  // namespace tilemoe::gemm
