// The grouped product on any platform's matrix tile. There is one kernel for each shape of tile;
// dtypes, layouts and the epilogue's options are chosen at run time.
//
// A sum runs along the depth in one order, whatever the shape and whichever rows share its tile. So
// a row's bits do not depend on the batch.
#include "op_kernel/gemm/epilogue.h"
#include "op_kernel/gemm/portable/mainloop.h"

namespace tilemoe::experts {
namespace {

// One wave's part of a block's tile.
template <int32_t kKey>
class WaveTile {
 public:
  // Each dtype has a loop of its own. With the choice inside one, the sums would be copied about.
  __device__ void accumulate(Mainloop<kKey>& mainloop, const GemmDesc& desc) {
    const DType dtype = desc.weights.dtype;
    if (dtype == DType::kBFloat16) {
      add_unscaled<BFloat16>(mainloop);
    } else if (kKey == kWide || dtype == DType::kFloat16) {
      add_unscaled<Half>(mainloop);
    } else if constexpr (kKey != kWide) {  // That has no registers for a second set of sums.
      with_eight_bit_type(dtype, [&, block_scales = desc.block_scales](auto type) {
        mainloop.run(
            [&](const KBlock& k_block) { add_scaled<decltype(type)>(block_scales, k_block); });
      });
    }
  }

  // In each pass every wave lays 16 of its rows where the ring was, and the block finishes them.
  __device__ void write(const Epilogue& epilogue, const GemmParams& params, int rows) {
    auto* staged = static_cast<float*>(block::shared_base());
    const int vector_bits = lowest_bit(static_cast<uint32_t>(params.tile_columns / kVector));
    for (const int pass : one_by_one(least(kM, ceil_div(rows, matrix::kRows)))) {
      lay_down(acc_[0], staged + band() * matrix::kRows * kPitch + b_row());
      // The next rows move up, since indexing registers by the pass would put them in memory.
      TILEMOE_UNROLL
      for (int i = kN; i < kM * kN; ++i) acc_[i / kN - 1][i % kN] = acc_[i / kN][i % kN];
      block::sync();
      for (const int i : block::by_thread(kBands * matrix::kRows << vector_bits)) {
        const unsigned line = i >> vector_bits;
        const int row = (line / matrix::kRows * kM + pass) * matrix::kRows + line % matrix::kRows;
        epilogue.finish(staged + line * kPitch, row, i - (line << vector_bits));
      }
      block::sync();
    }
  }

 private:
  static constexpr int kRows = shape_of(kKey).rows;
  static constexpr int kM = shape_of(kKey).wave_rows / matrix::kRows;
  static constexpr int kN = shape_of(kKey).wave_b_rows / matrix::kRows;
  static constexpr int kBands = kRows / shape_of(kKey).wave_rows;  // Of waves with the same rows.
  static constexpr int kPitch = shape_of(kKey).acc_pitch();
  static_assert(kBands * matrix::kRows * kPitch * sizeof(float) <= shape_of(kKey).stage_bytes());

  template <class Accumulator>
  using Accumulators = matrix::Accumulators<Accumulator>[kM][kN];

  __device__ static int band() { return wave::index() % kBands; }
  __device__ static int row() { return band() * kM * matrix::kRows; }
  __device__ static int b_row() { return wave::index() / kBands * kN * matrix::kRows; }

  template <matrix::Side kSide, int kCount>
  __device__ static void load(Word (&fragments)[kCount], const Word* rows, int first_word) {
    TILEMOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      fragments[i] = matrix::load<kSide>([&](int row, int word) {
        return rows + i * matrix::kRows * kKBlockWords + swizzled(row, first_word + word);
      });
    }
  }

  // A wave's fragments of a step, matrix::kWords deep.
  struct Slice {
    Word left[kM];
    Word right[kN];
  };

  __device__ static Slice slice_at(const Word* stage, int word) {
    Slice slice;
    load<matrix::Side::kA>(slice.left, stage + row() * kKBlockWords, word);
    load<matrix::Side::kB>(slice.right, stage + (kRows + b_row()) * kKBlockWords, word);
    return slice;
  }

  template <class T>
  __device__ static void multiply(Accumulators<matrix::AccumulatorOf<T>>& acc,
                                  const KBlock& k_block) {
    const auto add = [&](int word) {
      const Slice slice = slice_at(k_block.words, word);
      matrix::mma<T>(acc, slice.left, slice.right);
    };
    if constexpr (matrix::kNative<T> || kM == 1) {
      TILEMOE_UNROLL
      for (int word = 0; word < kKBlockWords; word += matrix::kWords) add(word);
    } else {  // Widened fragments leave no registers for the next ones.
      for (const int word : Stride<int>{0, kKBlockWords, matrix::kWords}) add(word);
    }
  }

  template <class T>
  __device__ void add_unscaled(Mainloop<kKey>& mainloop) {
    if constexpr (kKey == kWide && wave::kSize == 32) {
      mainloop.run_in_slices(
          slice_at, [&](const Slice& slice) { matrix::mma<T>(acc_, slice.left, slice.right); });
    } else {
      mainloop.run([&](const KBlock& k_block) { multiply<T>(acc_, k_block); });
    }
  }

  // In 8 bits each step has its own scales. A wave's channels lie in one block of the weights.
  template <class T>
  __device__ void add_scaled(bool block_scales, const KBlock& k_block) {
    Accumulators<matrix::AccumulatorOf<T>> partial{};
    multiply<T>(partial, k_block);
    const float block_scale = block_scales ? k_block.scales[kRows + b_row() / 16] : 1.0F;
    TILEMOE_UNROLL
    for (int m = 0; m < kM; ++m) {
      TILEMOE_UNROLL
      for (int i = 0; i < matrix::kAccumulators; ++i) {
        const float scale =
            k_block.scales[row() + m * matrix::kRows + matrix::row(i)] * block_scale;
        TILEMOE_UNROLL
        for (int n = 0; n < kN; ++n) {
          float& sum = acc_[m][n].values[i];
          sum = fmaf(static_cast<float>(partial[m][n].values[i]), scale, sum);
        }
      }
    }
  }

  __device__ static void lay_down(const matrix::Accumulators<float> (&acc)[kN], float* to) {
    struct alignas(matrix::kRun * sizeof(float)) Run {
      float values[matrix::kRun];
    };
    TILEMOE_UNROLL
    for (int n = 0; n < kN; ++n) {
      TILEMOE_UNROLL
      for (int i = 0; i < matrix::kAccumulators; i += matrix::kRun) {
        Run run;
        TILEMOE_UNROLL
        for (int j = 0; j < matrix::kRun; ++j) run.values[j] = acc[n].values[i + j];
        float* at = to + matrix::row(i) * kPitch + n * matrix::kRows + matrix::column(i);
        *reinterpret_cast<Run*>(at) = run;
      }
    }
  }

  Accumulators<float> acc_{};
};

template <int32_t kKey>
TILEMOE_KERNEL(shape_of(kKey).waves() * wave::kSize * (kKey == kNarrow ? 3 : 1))
void gemm_portable(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
                   TILEMOE_IN Context context) {
  constexpr Shape kShape = shape_of(kKey);
  const KernelArgs args(arguments, tiling, context);
  grid::await_previous();
  args.write_route_weights(block::threads());
  const GemmParams& params = tiling.gemms[context.part];
  const TileScheduler items(args, params);
  for (const int index : Stride<int>{block::index(), items.count(), block::count()}) {
    const WorkTile work = items.at(index);
    if (work.tile.rows == 0) continue;
    Mainloop<kKey> mainloop(args, params, tiling.layout, work);
    const EpilogueParams epilogue_params(args, params, tiling.layout, kShape);
    epilogue_params.take(args, params, work, block::thread());
    block::sync();
    mainloop.fill();
    WaveTile<kKey> tile;
    tile.accumulate(mainloop, params.desc);
    grid::admit_next();
    tile.write(Epilogue(params, epilogue_params, work.column), params, work.tile.rows);
  }
}

const RegisterFamily kNarrowKernel(kNarrow, kNarrow,
                                   {{kGemm, kernel_entry<gemm_portable<kNarrow>>()}});
const RegisterFamily kMediumKernel(kMedium, kMedium,
                                   {{kGemm, kernel_entry<gemm_portable<kMedium>>()}});
const RegisterFamily kWideKernel(kWide, kWide, {{kGemm, kernel_entry<gemm_portable<kWide>>()}});

}  // namespace
}  // namespace tilemoe::experts
