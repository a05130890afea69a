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
  __device__ void accumulate(Ring<kKey>& ring, const Layer& layer) {
    const DType dtype = layer.weights.dtype;
    if (dtype == DType::kBFloat16) {
      add_unscaled<BFloat16>(ring);
    } else if (kKey == kWide || dtype == DType::kFloat16) {
      add_unscaled<Half>(ring);
    } else if constexpr (kKey != kWide) {  // That has no registers for a second set of sums.
      with_eight_bit_type(dtype, [&, block_scales = layer.block_scales](auto type) {
        ring.run([&](const Step& step) { add_scaled<decltype(type)>(block_scales, step); });
      });
    }
  }

  // In each pass every wave lays 16 of its rows where the ring was, and the block finishes them.
  __device__ void write(const Epilogue& epilogue, const Product& product, int rows) {
    auto* staged = static_cast<float*>(block::shared_base());
    const int vector_bits = lowest_bit(static_cast<uint32_t>(product.tile_columns / kVector));
    for (const int pass : one_by_one(least(kM, ceil_div(rows, matrix::kRows)))) {
      lay_down(sums_[0], staged + band() * matrix::kRows * kPitch + channel());
      // The next rows move up, since indexing registers by the pass would put them in memory.
      TILEMOE_UNROLL
      for (int i = kN; i < kM * kN; ++i) sums_[i / kN - 1][i % kN] = sums_[i / kN][i % kN];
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
  static constexpr int kN = shape_of(kKey).wave_channels / matrix::kRows;
  static constexpr int kBands = kRows / shape_of(kKey).wave_rows;  // Of waves with the same rows.
  static constexpr int kPitch = shape_of(kKey).sums_pitch();
  static_assert(kBands * matrix::kRows * kPitch * sizeof(float) <= shape_of(kKey).stage_bytes());

  template <class Sum>
  using Sums = matrix::Sums<Sum>[kM][kN];

  __device__ static int band() { return wave::index() % kBands; }
  __device__ static int row() { return band() * kM * matrix::kRows; }
  __device__ static int channel() { return wave::index() / kBands * kN * matrix::kRows; }

  template <matrix::Side kSide, int kCount>
  __device__ static void load(Word (&fragments)[kCount], const Word* rows, int first_word) {
    TILEMOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      fragments[i] = matrix::load<kSide>([&](int row, int word) {
        return rows + i * matrix::kRows * kStepWords + swizzled(row, first_word + word);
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
    load<matrix::Side::kLeft>(slice.left, stage + row() * kStepWords, word);
    load<matrix::Side::kRight>(slice.right, stage + (kRows + channel()) * kStepWords, word);
    return slice;
  }

  template <class T>
  __device__ static void multiply(Sums<matrix::SumOf<T>>& sums, const Step& step) {
    const auto add = [&](int word) {
      const Slice slice = slice_at(step.words, word);
      matrix::multiply<T>(sums, slice.left, slice.right);
    };
    if constexpr (matrix::kNative<T> || kM == 1) {
      TILEMOE_UNROLL
      for (int word = 0; word < kStepWords; word += matrix::kWords) add(word);
    } else {  // Widened fragments leave no registers for the next ones.
      for (const int word : Stride<int>{0, kStepWords, matrix::kWords}) add(word);
    }
  }

  template <class T>
  __device__ void add_unscaled(Ring<kKey>& ring) {
    if constexpr (kKey == kWide && wave::kSize == 32) {
      ring.run_in_slices(slice_at, [&](const Slice& slice) {
        matrix::multiply<T>(sums_, slice.left, slice.right);
      });
    } else {
      ring.run([&](const Step& step) { multiply<T>(sums_, step); });
    }
  }

  // In 8 bits each step has its own scales. A wave's channels lie in one block of the weights.
  template <class T>
  __device__ void add_scaled(bool block_scales, const Step& step) {
    Sums<matrix::SumOf<T>> partial{};
    multiply<T>(partial, step);
    const float block_scale = block_scales ? step.scales[kRows + channel() / 16] : 1.0F;
    TILEMOE_UNROLL
    for (int m = 0; m < kM; ++m) {
      TILEMOE_UNROLL
      for (int i = 0; i < matrix::kSums; ++i) {
        const float scale = step.scales[row() + m * matrix::kRows + matrix::row(i)] * block_scale;
        TILEMOE_UNROLL
        for (int n = 0; n < kN; ++n) {
          float& sum = sums_[m][n].values[i];
          sum = fmaf(static_cast<float>(partial[m][n].values[i]), scale, sum);
        }
      }
    }
  }

  __device__ static void lay_down(const matrix::Sums<float> (&sums)[kN], float* to) {
    struct alignas(matrix::kRun * sizeof(float)) Run {
      float values[matrix::kRun];
    };
    TILEMOE_UNROLL
    for (int n = 0; n < kN; ++n) {
      TILEMOE_UNROLL
      for (int i = 0; i < matrix::kSums; i += matrix::kRun) {
        Run run;
        TILEMOE_UNROLL
        for (int j = 0; j < matrix::kRun; ++j) run.values[j] = sums[n].values[i + j];
        float* at = to + matrix::row(i) * kPitch + n * matrix::kRows + matrix::column(i);
        *reinterpret_cast<Run*>(at) = run;
      }
    }
  }

  Sums<float> sums_{};
};

template <int32_t kKey>
TILEMOE_KERNEL(shape_of(kKey).waves() * wave::kSize * (kKey == kNarrow ? 3 : 1))
void multiply(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
              TILEMOE_IN Context context) {
  constexpr Shape kShape = shape_of(kKey);
  const Job job(arguments, tiling, context);
  grid::await_previous();
  job.share_lone_routes(block::threads());
  const Product& product = tiling.products[context.part];
  const Items items(job, product);
  for (const int index : Stride<int>{block::index(), items.count(), block::count()}) {
    const Item item = items.at(index);
    if (item.tile.rows == 0) continue;
    Ring<kKey> ring(job, product, tiling.staging, item);
    const Notes notes(job, product, tiling.staging, kShape);
    notes.take(job, product, item, block::thread());
    block::sync();
    ring.fill();
    WaveTile<kKey> tile;
    tile.accumulate(ring, product.layer);
    grid::admit_next();
    tile.write(Epilogue(product, notes, item.column), product, item.tile.rows);
  }
}

const RegisterFamily kNarrowKernel(kNarrow, kNarrow,
                                   {{kMultiply, kernel_entry<multiply<kNarrow>>()}});
const RegisterFamily kMediumKernel(kMedium, kMedium,
                                   {{kMultiply, kernel_entry<multiply<kMedium>>()}});
const RegisterFamily kWideKernel(kWide, kWide, {{kMultiply, kernel_entry<multiply<kWide>>()}});

}  // namespace
}  // namespace tilemoe::experts
