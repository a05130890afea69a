// A block converts a row, or with few rows a part of one. A row that fits its registers is read
// once, unless the whole tensor shares a scale.
#include "tiling/routing/quantize.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/rows.h"
#include "op_kernel/vectors.h"

namespace tilemoe::ops::quantize {
namespace {

template <class T>
constexpr int kFullDepth = kHeldBytes / sizeof(Stored<T>);

// What a row of y is made from, and the piece of it that the block holds.
template <class T, int kDepth = kFullDepth<T>>
class Source {
 public:
  static constexpr int kTeam = kGroupColumns / kVector / kDepth;  // Lanes that hold a group.

  __device__ Source(const Tensors& t, const Tiling& tiling, int row)
      : smooth_(t.smooth_scale), columns_(tiling.columns) {
    int token = row;
    if (tiling.per_route) {
      token = row % tiling.tokens;
      const int64_t expert = Ids{t.topk_ids, tiling.wide_ids}(token, row / tiling.tokens);
      if (expert >= 0 && expert < tiling.experts) {
        smooth_ = t.expert_smooth_scale + expert * tiling.columns;
      } else {
        columns_ = 0;
      }
    }
    x_ = t.x.as<T>().row(token);
  }

  __device__ void load(int first) {
    first_ = first;
    if (Stored<T>::has_words(x_, columns_)) {
      TILEMOE_UNROLL
      for (int i = 0; i < kDepth; ++i) held_[i] = Stored<T>::by_words(x_, column(i), columns_);
    } else {
      TILEMOE_UNROLL
      for (int i = 0; i < kDepth; ++i) held_[i] = Stored<T>::by_elements(x_, column(i), columns_);
    }
  }

  __device__ int column(int i) const {
    const unsigned thread = block::thread();
    return first_ + thread / kTeam * kGroupColumns + (i * kTeam + thread % kTeam) * kVector;
  }

  __device__ Float32x8 floats(int i) const {
    Float32x8 vector = held_[i].floats();
    if (smooth_ == nullptr) return vector;

    using Factors = Stored<float>;
    const Factors factors = Factors::has_words(smooth_, columns_)
                                ? Factors::by_words(smooth_, column(i), columns_)
                                : Factors::by_elements(smooth_, column(i), columns_);
    TILEMOE_UNROLL
    for (int j = 0; j < kVector; ++j) vector.values[j] *= factors[j];
    return vector;
  }

  // This thread's largest magnitude in the piece.
  __device__ float held_peak() const {
    float peak = 0.0F;
    TILEMOE_UNROLL
    for (int i = 0; i < kDepth; ++i) peak = fmaxf(peak, floats(i).peak());
    return peak;
  }

  // This thread's largest magnitude in the whole row. Leaves the first piece loaded.
  __device__ float peak(const Tiling& tiling) {
    float peak = 0.0F;
    for (int first = tiling.last_piece; first >= 0; first -= tiling.piece_columns) {
      load(first);
      peak = fmaxf(peak, held_peak());
    }
    return peak;
  }

 private:
  const T* x_;
  const float* smooth_;
  int columns_;
  int first_ = 0;
  Stored<T> held_[kDepth] = {};
};

__device__ float block_peak(const Tiling& tiling, float peak) {
  float* peaks = block::shared(tiling.wave_peaks);
  peak = wave_peak(peak);
  if (wave::lane() == 0) peaks[wave::index()] = peak;
  block::sync();
  return wave_peak(wave::lane() < wave::count() ? peaks[wave::lane()] : 0.0F);
}

template <class T, int kDepth>
__device__ void write_piece(const Tensors& t, const Tiling& tiling, int row,
                            const Source<T, kDepth>& source, float scale) {
  with_eight_bit_type(tiling.dtype, [&](auto type) {
    TILEMOE_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      write_vector(t.y.as<uint8_t>().row(row), source.column(i), tiling.columns,
                   source.floats(i).template quantised<decltype(type)>(scale));
    }
  });
}

template <class T>
TILEMOE_KERNEL(kMaxThreads)
void measure(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  float peak = 0.0F;
  // The rows go backwards, so that the conversion starts with the rows that are still in the cache.
  for (int row = tiling.rows - 1 - block::index(); row >= 0; row -= block::count())
    peak = fmaxf(peak, Source<T>(t, tiling, row).peak(tiling));
  peak = block_peak(tiling, peak);
  if (block::thread() == 0) tiling.block_peaks.in(context.workspace)[block::index()] = peak;
}

TILEMOE_KERNEL(kMaxThreads)
void fold(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  float peak = 0.0F;
  for (int i = block::thread(); i < tiling.measuring_blocks; i += block::threads())
    peak = fmaxf(peak, tiling.block_peaks.in(context.workspace)[i]);
  const float scale = scale_for(block_peak(tiling, peak), tiling.dtype);
  if (block::thread() == 0) t.scale(0, 0) = scale;
}

// The fast path for aligned rows with a scale for each group. Half the block's lanes take two
// vectors each, and the other waves leave.
template <class T, class Out>
__device__ void convert_pairs(const Tensors& t, const Tiling& tiling, int row, int piece) {
  using Pair = VectorPair<T>;
  const int first = piece * tiling.piece_columns;
  const int end = least(first + tiling.piece_columns, tiling.columns);
  const int column = first + block::thread() * Pair::kColumns;
  const auto* x = reinterpret_cast<const std::byte*>(t.x.as<T>().row(row));
  grid::take_turn();
  if (column - wave::lane() * Pair::kColumns >= end) return;
  Pair::template convert<Out>(x, t.y.as<std::byte>().row(row), column, end,
                              [&](int group, float scale) { t.scale(row, group) = scale; });
}

template <class T, int kDepth = kFullDepth<T>>
TILEMOE_KERNEL(kMaxThreads)
void convert(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  // Several blocks share a row only under the `few` keys, where a thread holds one vector.
  const int sharing = kDepth == 1 ? tiling.blocks_per_row : 1;
  const int row = block::index() / sharing;
  if constexpr (kDepth == 1) {
    const uint64_t alignment = rows_of(t.x, sizeof(T)).alignment() | rows_of(t.y, 1).alignment();
    if (tiling.by_pairs && alignment % sizeof(Word) == 0) {
      return with_eight_bit_type(tiling.dtype, [&](auto type) {
        convert_pairs<T, decltype(type)>(t, tiling, row, block::index() - row * sharing);
      });
    }
  }
  const bool per_token = tiling.granularity == Granularity::kPerToken;
  grid::take_turn();
  Source<T, kDepth> source(t, tiling, row);
  float scale = tiling.granularity == Granularity::kPerTensor ? t.scale(0, 0) : 0.0F;
  if (per_token) {
    scale = scale_for(block_peak(tiling, source.peak(tiling)), tiling.dtype);
    if (block::thread() == 0) t.scale(row, 0) = scale;
  }
  for (int first = block::index() % sharing * tiling.piece_columns; first < tiling.columns;
       first += sharing * tiling.piece_columns) {
    if (first > 0 || !per_token) source.load(first);
    if (tiling.granularity == Granularity::kPer1x128) {
      scale = scale_for(team_peak<Source<T, kDepth>::kTeam>(source.held_peak()), tiling.dtype);
      const int column = source.column(0);
      if (column % kGroupColumns == 0 && column < tiling.columns)
        t.scale(row, column / kGroupColumns) = scale;
    }
    write_piece(t, tiling, row, source, scale);
  }
}

const RegisterEarlyKernels kKernels(kOp,
                                    {
                                        {kFp32, kernel_entry<convert<float>>(), kConvert},
                                        {kFp16, kernel_entry<convert<Half>>(), kConvert},
                                        {kBf16, kernel_entry<convert<BFloat16>>(), kConvert},
                                        {kFewFp32, kernel_entry<convert<float, 1>>(), kConvert},
                                        {kFewFp16, kernel_entry<convert<Half, 1>>(), kConvert},
                                        {kFewBf16, kernel_entry<convert<BFloat16, 1>>(), kConvert},
                                        {kFp32, kernel_entry<measure<float>>(), kMeasure},
                                        {kFp16, kernel_entry<measure<Half>>(), kMeasure},
                                        {kBf16, kernel_entry<measure<BFloat16>>(), kMeasure},
                                        {kFp32, kernel_entry<fold>(), kFold},
                                        {kFp16, kernel_entry<fold>(), kFold},
                                        {kBf16, kernel_entry<fold>(), kFold},
                                    });

}  // namespace
}  // namespace tilemoe::ops::quantize
