// A block has one tile of the result. Its waves take the columns of x and w in turns, straight from
// memory into the matrix units, and their sums are then added in order.
#include "tiling/gemm/split_k.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"
#include "op_kernel/platform/matrix.h"
#include "op_kernel/vectors.h"

namespace tilemoe::ops::linear::split {
namespace {

using matrix::Side;
static_assert(kTile == matrix::kRows && kStepColumns == 4 * kVector);

// A step is four words of each of 16 rows, and so this many words a lane, and this many fragments.
constexpr int kHeld = 4 * kTile / wave::kSize;

// A lane's part of a step. Which columns meet in a fragment does not matter if both operands agree,
// so a lane loads whole words of the rows that the layout gives it, and no shuffle is needed.
struct Step {
  Word words[kHeld];

  __device__ static int row(int held) { return matrix::quad_at(Side::kA, wave::lane(), held).row; }
  __device__ static int word() { return kHeld == 1 ? wave::lane() / kTile : wave::lane() % 4; }

  __device__ Word fragment(Side side, int index) const {
    if constexpr (kHeld == 1) return words[0];
    Word fragment;
    TILEMOE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const matrix::Quad quad = matrix::quad_at(side, 0, part);
      fragment.parts[part] = words[quad.row / 8 % kHeld].parts[2 * index + quad.word];
    }
    return fragment;
  }
};

// A tile's rows of x or of w. Past the last row, that one is repeated.
template <class T>
struct Operand {
  const T* rows[kHeld];

  __device__ Operand(Strided<const void> tensor, int first, int count) {
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      int64_t offset = least(first + Step::row(i), count - 1) * tensor.row_stride;
      keep_rolled(offset);  // Or nvcc works it out again for every load.
      rows[i] = tensor.as<T>().data + offset;
    }
  }

  template <bool kWords>
  __device__ Step load(int step, int columns) const {
    const int column = step * kStepColumns + Step::word() * kVector;
    Step loaded;
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      loaded.words[i] = kWords ? Stored<T>::by_words(rows[i], column, columns).words[0]
                               : Stored<T>::by_elements(rows[i], column, columns).words[0];
    }
    return loaded;
  }
};

template <class T, bool kWords>
__device__ matrix::Accumulators<float> multiply(const Operand<T>& x, const Operand<T>& w,
                                                int columns) {
  struct Pair {
    Step x;
    Step w;
  };
  matrix::Accumulators<float> acc[1][1]{};
  const auto load = [&](int step) {
    return Pair{x.template load<kWords>(step, columns), w.template load<kWords>(step, columns)};
  };
  const int steps = (columns + kStepColumns - 1) / kStepColumns;
  load_ahead<kWords ? kDepth : 1>(block::by_wave(steps), load, [&](int /*step*/, const Pair& pair) {
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const Word left[] = {pair.x.fragment(Side::kA, i)};
      const Word right[] = {pair.w.fragment(Side::kB, i)};
      matrix::mma<T>(acc, left, right);
    }
  });
  return acc[0][0];
}

__device__ float bias_of(const void* bias, DType dtype, int channel) {
  if (bias == nullptr) return 0;
  if (dtype == DType::kFloat32) return static_cast<const float*>(bias)[channel];
  return dtype == DType::kFloat16 ? to_float(static_cast<const Half*>(bias)[channel])
                                  : to_float(static_cast<const BFloat16*>(bias)[channel]);
}

template <class T>
TILEMOE_KERNEL(kThreads)
void linear(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  const auto has_words = [&](Strided<const void> tensor) {
    return Stored<T>::has_words(tensor.as<T>().data, tiling.columns) &&
           tensor.row_stride % kVector == 0;
  };
  float* partials = block::shared(tiling.partials);
  grid::take_turn();

  for (const int tile : Stride<int>{block::index(), tiling.tiles, block::count()}) {
    const int first_token = tiling.channel_tiles.quotient(tile) * kTile;
    const int first_channel = tiling.channel_tiles.remainder(tile) * kTile;
    const Operand<T> x(t.x, first_token, tiling.tokens);
    const Operand<T> w(t.w, first_channel, tiling.channels);
    const matrix::Accumulators<float> acc = has_words(t.x) && has_words(t.w)
                                                ? multiply<T, true>(x, w, tiling.columns)
                                                : multiply<T, false>(x, w, tiling.columns);
    TILEMOE_UNROLL
    for (int i = 0; i < matrix::kAccumulators; ++i)
      partials[(wave::index() * kTile + matrix::row(i)) * kTile + matrix::column(i)] =
          acc.values[i];
    block::sync();

    for (const int cell : block::by_thread(kTile * kTile)) {
      const int token = first_token + cell / kTile;
      const int channel = first_channel + cell % kTile;
      if (token >= tiling.tokens || channel >= tiling.channels) continue;
      float sum = bias_of(t.bias, tiling.bias, channel);
      load_ahead<8>(
          one_by_one(wave::count()),
          [&](int from) { return partials[from * kTile * kTile + cell]; },
          [&](int /*from*/, float partial) { sum += partial; });
      if (tiling.wide_out) {
        t.y.as<float>().row(token)[channel] = sum;
      } else {
        t.y.as<T>().row(token)[channel] = from_float<T>(sum);
      }
    }
    block::sync();
  }
}

const RegisterEarlyKernels kKernels(kOp, {
                                             {kSplitFloat16, kernel_entry<linear<Half>>()},
                                             {kSplitBFloat16, kernel_entry<linear<BFloat16>>()},
                                         });

}  // namespace
}  // namespace tilemoe::ops::linear::split
