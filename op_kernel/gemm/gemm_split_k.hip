// linear by split-K within a block. A block has one 16 × 16 tile of y. Its waves take the k-blocks
// in turns, straight from global memory into MMA fragments, and their accumulators are then added
// in order. For very few tokens a block has one element of y instead.
#include "op_kernel/gemm/accumulator_swizzle.h"
#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"
#include "op_kernel/platform/matrix.h"
#include "op_kernel/vectors.h"
#include "tiling/gemm/split_k.h"

namespace tilemoe::ops::linear::split_k {
namespace {

using matrix::Side;
static_assert(kTile == matrix::kRows && kKBlock == 4 * kVector);

// A k-block is four words of each of 16 rows: this many words a lane, and this many fragments.
constexpr int kHeld = 4 * kTile / wave::kSize;

// A lane's part of a k-block. Which k meet in a fragment does not matter if both operands agree, so
// a lane loads whole words of the rows that the fragment layout gives it, and needs no shuffle.
struct KBlock {
  Word words[kHeld];

  __device__ static int row(int held) { return matrix::quad_at(Side::kA, wave::lane(), held).row; }
  __device__ static int word() { return kHeld == 1 ? wave::lane() / kTile : wave::lane() % 4; }
  __device__ static int column(int k_block) { return k_block * kKBlock + word() * kVector; }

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
struct TileRows {
  const T* rows[kHeld];

  __device__ TileRows(Strided<const void> tensor, int first, int count) {
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      int64_t offset = least(first + KBlock::row(i), count - 1) * tensor.row_stride;
      keep_rolled(offset);  // Keeps nvcc from computing the offset again for every load.
      rows[i] = tensor.as<T>().data + offset;
    }
  }

  struct Loaded {
    Stored<T> vectors[kHeld];
  };

  // For a lane that holds one row, of whole vectors. Past the last vector, that one is repeated.
  __device__ Loaded load_unmasked(int k_block, int k) const {
    const T* from = rows[0] + least(KBlock::column(k_block), k - kVector);
    return {{*reinterpret_cast<const Stored<T>*>(from)}};
  }

  template <bool kAligned>
  __device__ Loaded load(int k_block, int k) const {
    const int column = KBlock::column(k_block);
    Loaded loaded;
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      loaded.vectors[i] = kAligned ? Stored<T>::by_words(rows[i], column, k)
                                   : Stored<T>::by_elements(rows[i], column, k);
    }
    return loaded;
  }
};

// A k-block of T as the exact sum of k-blocks of Term, the largest first. A bfloat16 holds 8 bits
// of a significand, so a float16 takes two and a float32 three.
template <class T, class Term>
struct Terms {
  static constexpr int kCount = std::is_same_v<T, Term> ? 1 : sizeof(T) / 2 + 1;
  KBlock terms[kCount];

  __device__ explicit Terms(const typename TileRows<T>::Loaded& loaded) {
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if constexpr (kCount == 1) {
        terms[0].words[i] = loaded.vectors[i].words[0];
      } else {
        Float32x8 rest = loaded.vectors[i].floats();
        TILEMOE_UNROLL
        for (KBlock& term : terms) term.words[i] = take_leading_bits(rest);
      }
    }
  }

  __device__ static Word take_leading_bits(Float32x8& rest) {
    Word word{};
    TILEMOE_UNROLL
    for (int j = 0; j < kVector; ++j) {
      const uint32_t leading = bit_cast<uint32_t>(rest.values[j]) & 0xffff0000;
      word.parts[j / 2] |= j % 2 == 0 ? leading >> 16 : leading;
      rest.values[j] -= bit_cast<float>(leading);
    }
    return word;
  }
};

// As load_ahead() over this wave's k-blocks, for a chip that awaits loads in order. They have no
// branch around them, so the compiler can wait for the oldest alone, and its registers are refilled
// at once. Only the last round can reach past k.
template <int kDepth, class Load, class Use>
__device__ void stream(int k, Load load, Use use) {
  const auto k_block = [](int first, int i) { return first + i * wave::count() + wave::index(); };
  const int round = kDepth * wave::count();
  using Loaded = decltype(load(0));
  struct Words {
    NativeWord words[sizeof(Loaded) / sizeof(Word)];
  };
  Words held[kDepth];
  TILEMOE_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    held[i] = bit_cast<Words>(load(k_block(0, i)));
    matrix::keep_order();
  }
  int first = 0;
  for (; (first + round) * kKBlock < k; first += round) {
    TILEMOE_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      TILEMOE_UNROLL
      for (NativeWord& word : held[i].words) keep_whole(word);
      use(k_block(first, i), bit_cast<Loaded>(held[i]));
      matrix::keep_order();
      held[i] = bit_cast<Words>(load(k_block(first + round, i)));
      matrix::keep_order();
    }
  }
  TILEMOE_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    if (KBlock::column(k_block(first, i)) >= k) held[i] = {};
    use(k_block(first, i), bit_cast<Loaded>(held[i]));
  }
}

// This wave's split of the tile.
template <bool kAligned, class T, class W>
__device__ matrix::Accumulators<float> accumulate(const TileRows<T>& x, const TileRows<W>& w,
                                                  int k) {
  using Term = std::conditional_t<std::is_same_v<T, W>, T, BFloat16>;
  struct Pair {
    typename TileRows<T>::Loaded x;
    typename TileRows<W>::Loaded w;
  };
  matrix::Accumulators<float> acc[1][1]{};
  const auto mma = [&](int /*k_block*/, const Pair& pair) {
    const Terms<T, Term> xs(pair.x);
    const Terms<W, Term> ws(pair.w);
    TILEMOE_UNROLL
    for (int i = 0; i < kHeld * xs.kCount * ws.kCount; ++i) {
      const int product = i / kHeld;
      const Word a[] = {xs.terms[product / ws.kCount].fragment(Side::kA, i % kHeld)};
      const Word b[] = {ws.terms[product % ws.kCount].fragment(Side::kB, i % kHeld)};
      matrix::mma<Term>(acc, a, b);
    }
  };
  constexpr int kInFlight = kAligned ? kKBlocksInFlight * sizeof(T) / sizeof(W) : 1;
  if constexpr (kAligned && kHeld == 1) {
    const auto load = [&](int k_block) {
      return Pair{x.load_unmasked(k_block, k), w.load_unmasked(k_block, k)};
    };
    stream<kInFlight>(k, load, mma);
  } else {
    const auto load = [&](int k_block) {
      return Pair{x.template load<kAligned>(k_block, k), w.template load<kAligned>(k_block, k)};
    };
    load_ahead<kInFlight>(block::by_wave((k + kKBlock - 1) / kKBlock), load, mma);
  }
  return acc[0][0];
}

__device__ float bias_of(const void* bias, DType dtype, int column) {
  if (bias == nullptr) return 0;
  if (dtype == DType::kFloat32) return static_cast<const float*>(bias)[column];
  return dtype == DType::kFloat16 ? to_float(static_cast<const Half*>(bias)[column])
                                  : to_float(static_cast<const BFloat16*>(bias)[column]);
}

template <class T>
__device__ bool operands_have_words(const Tensors& t, int k) {
  const auto has_words = [&](Strided<const void> tensor) {
    return Stored<T>::has_words(tensor.as<T>().data, k) && tensor.row_stride % kVector == 0;
  };
  return has_words(t.x) && has_words(t.w);
}

template <class T>
__device__ void store(const Tensors& t, const Tiling& tiling, int row, int column, float sum) {
  if (tiling.float32_out) {
    t.y.as<float>().row(row)[column] = sum;
  } else {
    t.y.as<T>().row(row)[column] = from_float<T>(sum);
  }
}

// In a model, the last layer's weights have pushed both w and the kernel's code out of the caches.
// So this spreads w over all cores, and is short.
template <class T>
TILEMOE_KERNEL(kThreads)
void dot(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  const int row = tiling.n_tiles.quotient(block::index());
  const int column = tiling.n_tiles.remainder(block::index());
  const T* x = t.x.as<T>().row(row);
  const T* w = t.w.as<T>().row(column);
  const bool aligned = operands_have_words<T>(t, tiling.k);
  grid::take_turn();

  float sum = 0;
  const float bias = bias_of(t.bias, tiling.bias, column);
  for (const int vector : block::by_thread(ceil_div(tiling.k, kVector))) {
    const auto product = [&](auto load) {
      return load(x, vector * kVector, tiling.k)
          .floats()
          .dot(load(w, vector * kVector, tiling.k).floats());
    };
    sum += aligned ? product([](auto... where) { return Stored<T>::by_words(where...); })
                   : product([](auto... where) { return Stored<T>::by_elements(where...); });
  }
  float* partials = block::shared(tiling.partials);
  sum = wave::sum(sum);
  if (wave::lane() == 0) partials[wave::index()] = sum;
  block::sync();
  sum = wave::sum(wave::lane() < wave::count() ? partials[wave::lane()] : 0.0F);
  if (block::thread() == 0) store<T>(t, tiling, row, column, sum + bias);
}

template <class T, class W = T>
TILEMOE_KERNEL(kThreads)
void gemm_split_k(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context /*context*/) {
  float* partials = block::shared(tiling.partials);
  grid::take_turn();

  for (const int tile : Stride<int>{block::index(), tiling.tiles, block::count()}) {
    const int first_row = tiling.n_tiles.quotient(tile) * kTile;
    const int first_column = tiling.n_tiles.remainder(tile) * kTile;
    const TileRows<T> x(t.x, first_row, tiling.m);
    const TileRows<W> w(t.w, first_column, tiling.n);
    const matrix::Accumulators<float> acc = operands_have_words<T>(t, tiling.k)
                                                ? accumulate<true>(x, w, tiling.k)
                                                : accumulate<false>(x, w, tiling.k);
    TILEMOE_UNROLL
    for (int i = 0; i < matrix::kAccumulators; i += matrix::kRun) {
      float* run = partials + (wave::index() * kTile + matrix::row(i)) * kTile +
                   gemm::place_in_tile(matrix::row(i), matrix::column(i));
      *reinterpret_cast<matrix::Run*>(run) = matrix::run_from(acc, i);
    }
    block::sync();

    for (const int cell : block::by_thread(kTile * kTile)) {
      const int row = first_row + cell / kTile;
      const int column =
          first_column + static_cast<int>(gemm::place_in_tile(cell / kTile, cell % kTile));
      if (row >= tiling.m || column >= tiling.n) continue;
      float sum = bias_of(t.bias, tiling.bias, column);
      load_ahead<8>(
          one_by_one(wave::count()),
          [&](int split) { return partials[split * kTile * kTile + cell]; },
          [&](int /*split*/, float partial) { sum += partial; });
      store<T>(t, tiling, row, column, sum);
    }
    block::sync();
  }
}

const RegisterEarlyKernels kKernels(
    kOp, {
             {kSplitFloat16, kernel_entry<gemm_split_k<Half>>()},
             {kSplitBFloat16, kernel_entry<gemm_split_k<BFloat16>>()},
             {kSplitFloat16, kernel_entry<dot<Half>>(), kDots},
             {kSplitBFloat16, kernel_entry<dot<BFloat16>>(), kDots},
             {kFloat16ByFloat32, kernel_entry<gemm_split_k<Half, float>>()},
             {kBFloat16ByFloat32, kernel_entry<gemm_split_k<BFloat16, float>>()},
         });

}  // namespace
}  // namespace tilemoe::ops::linear::split_k
