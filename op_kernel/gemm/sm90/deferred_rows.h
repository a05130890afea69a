// A wide tile's rows of D in 16 bits, which wait in registers for the next tile's first wgmmas.
//
// An SM takes about three k-blocks' time to send a tile of D to L2. Packed, the tile needs half the
// registers of its accumulators, so it can be stored while the tensor cores are already at work.
#pragma once

#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

// A half of the B rows is the gates, the ups, or 128 columns that have no gate. In wgmma's
// accumulator layout a thread has two rows of D. Of each eight columns it holds two neighbours in
// its first row, and then the same two in its second.
struct WideLayout {
  static constexpr int kHalf = Pipeline<kHopperWide>::kBRows / 2;
  static constexpr int kAccumulators = kHalf / 2;    // In a thread, for a half.
  static constexpr int kWords = kAccumulators / 16;  // Of one of its rows and a half, in 16 bits.

  // The thread's first or second row in the tile.
  __device__ static int row(int second) {
    return wave::index() * matrix::kRows + matrix::row(2 * second);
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
};

template <int kHalves>
class DeferredRows : WideLayout {
 public:
  static constexpr int kPieces = 2 * kHalves;  // By half, and by the thread's row.

  // Takes one more half, whose first column is `column`. `half` counts from 0.
  __device__ void add(const GemmParams& params, const EpilogueParams& loaded, int half, int column,
                      const float (&values)[kAccumulators]) {
    add([&](int second) { return loaded.row(row(second)).values; }, params.desc.n,
        params.d.format.dtype, half, column, values);
  }

  // The same for any rows of `columns`. `row_at(second)` gives each of the thread's two, or null.
  template <class RowAt>
  __device__ void add(RowAt row_at, const int& columns, const DType& dtype, int half, int column,
                      const float (&values)[kAccumulators]) {
    halves_ = half + 1;
    const int first = column + vector_column(0);
    TILEMOE_UNROLL
    for (int second = 0; second < 2 && half == 0; ++second) {
      auto* start = reinterpret_cast<uint16_t*>(row_at(second));
      rows_[second] = start == nullptr ? Row{} : Row{start + first, columns - first};
    }
    const auto pack = [&](auto type) {
      TILEMOE_UNROLL
      for (int i = 0; i < kAccumulators / 2; ++i) {
        words_[2 * half + i % 2][i / 8].parts[i / 2 % 4] =
            pack_pair<decltype(type)>(values[2 * i], values[2 * i + 1]);
      }
    };
    dtype == DType::kFloat16 ? pack(Half{}) : pack(BFloat16{});
  }

  // Replaces the first half's packed pair of values[i] and values[i + 1] by `change(i, pair)`.
  template <class Change>
  __device__ void revise(Change change) {
    TILEMOE_UNROLL
    for (int i = 0; i < kAccumulators / 2; ++i) {
      uint32_t& pair = words_[i % 2][i / 8].parts[i / 2 % 4];
      pair = change(2 * i, pair);
    }
  }

  // Stores one piece to rows that are aligned. It can do so only once.
  __device__ void store(int wanted) {
    TILEMOE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece == wanted)
        write(piece, [](uint16_t* to, const Word& word) { *reinterpret_cast<Word*>(to) = word; });
    }
  }

  // Stores all of it, and leaves nothing.
  __device__ void flush(bool aligned) {
    if (aligned) [[likely]] {
      TILEMOE_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) store(piece);
    } else {
      TILEMOE_UNROLL
      for (int piece = 0; piece < kPieces; ++piece)
        write(piece, [](uint16_t* to, const Word& word) { write_word(to, kVector, word); });
    }
    halves_ = 0;
  }

 private:
  // No branch comes between a piece's transposes, so that their shuffles overlap.
  template <class WriteWord>
  __device__ void write(int piece, WriteWord write_one) {
    if (piece / 2 >= halves_) return;
    TILEMOE_UNROLL
    for (Word& word : words_[piece]) transpose(word);
    const Row& out = rows_[piece % 2];
    TILEMOE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int column = piece / 2 * kHalf + 4 * i * kVector;
      if (column < out.columns) write_one(as_global(out.values) + column, words_[piece][i]);
    }
  }

  // From the lane's first vector on.
  struct Row {
    uint16_t* values;
    int columns;
  };

  int halves_ = 0;
  Row rows_[2] = {};
  Word words_[kPieces][kWords] = {};
};

}  // namespace tilemoe::gemm
