// Summing and zeroing rows at memory speed.
#pragma once

#include "op_kernel/platform/platform.h"
#include "op_kernel/rows.h"
#include "tiling/routing/stream.h"

namespace tilemoe::streaming {

// Unlike grid::wave(), this counts within a block first, so that a block's pieces are neighbours.
__device__ inline int wave_index() { return block::index() * wave::count() + wave::index(); }

// The grid calls `work(row, piece)` in one wave for each piece.
template <class Work>
__device__ void for_each_piece(int64_t rows, const Pieces& pieces, Work work) {
  for (int64_t item = wave_index(); item < rows * pieces.per_row; item += grid::waves())
    work(item / pieces.per_row, static_cast<int>(item % pieces.per_row));
}

// Times a row of zeros, it adds nothing. Adding +0 would change the sign of a sum that underflowed.
inline constexpr float kNoWeight = -0.0F;

// A term of a sum. One with no row adds nothing.
struct Addend {
  const std::byte* row = nullptr;
  float weight = kNoWeight;
};

// A wave sums bytes [offset, offset + bytes) of the rows addend(0) to addend(terms - 1), in that
// order and in float32. A lane has kDepth units of kRows rows in flight. It calls `await()` between
// finding those rows and loading them, which is the place for a PDL wait.
template <class T, class Unit, int kRows = kSumRows, int kDepth = kSumDepth, class Addends,
          class Await = NoWait>
__device__ void sum_piece(int terms, Addends addend, std::byte* out, int offset, int bytes,
                          Await await = {}) {
  using Values = Floats<T, Unit>;
  const int count = bytes / static_cast<int>(sizeof(Unit));
  for (int first = wave::lane(); first < count; first += kDepth * wave::kSize) {
    const auto at = [&](int i) { return first + i * wave::kSize; };
    Values sums[kDepth]{};
    for (int k = 0; k < terms; k += kRows) {
      Addend addends[kRows];
      Unit units[kRows][kDepth];
      TILEMOE_UNROLL
      for (int j = 0; j < kRows; ++j) addends[j] = k + j < terms ? addend(k + j) : Addend{};
      await();
      TILEMOE_UNROLL
      for (int j = 0; j < kRows; ++j) {
        TILEMOE_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          units[j][i] = Unit{};
          if (addends[j].row != nullptr && at(i) < count)
            units[j][i] = reinterpret_cast<const Unit*>(addends[j].row + offset)[at(i)];
        }
      }
      TILEMOE_UNROLL
      for (int j = 0; j < kRows; ++j) {
        TILEMOE_UNROLL
        for (int i = 0; i < kDepth; ++i)
          sums[i].add_scaled(addends[j].weight, Values::unpack(units[j][i]));
      }
    }
    TILEMOE_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (at(i) < count) reinterpret_cast<Unit*>(out + offset)[at(i)] = sums[i].pack();
    }
  }
}

// out[token] is the sum over k of addend(token, k). `alignment` is that of the addends' rows.
template <class T, int kRows = kSumRows, int kDepth = kSumDepth, class Addends,
          class Await = NoWait>
__device__ void sum_rows(const SumTiling& tiling, Rows<std::byte> out, uint64_t alignment,
                         Addends addend, Await await = {}) {
  const Pieces& pieces = tiling.pieces;
  const bool aligned = (alignment | out.alignment() | pieces.row_bytes) % sizeof(Word) == 0;
  for_each_piece(tiling.tokens, pieces, [&](int64_t token, int piece) {
    const auto term = [&](int k) { return addend(token, k); };
    const int offset = pieces.offset(piece);
    if (aligned) {
      sum_piece<T, Word, kRows, kDepth>(tiling.topk, term, out[token], offset, pieces.bytes(piece),
                                        await);
    } else {
      sum_piece<T, T, kRows, kDepth>(tiling.topk, term, out[token], offset, pieces.bytes(piece),
                                     await);
    }
  });
}

// `size` threads, of which this is number `member`, zero any range of bytes.
__device__ inline void zero_bytes(std::byte* begin, int64_t bytes, int member, int size) {
  constexpr int64_t kWord = sizeof(Word);
  const int64_t head = least<int64_t>(-reinterpret_cast<uintptr_t>(begin) % kWord, bytes);
  const int64_t words = (bytes - head) / kWord;
  const int64_t tail = head + words * kWord;
  for (int64_t i = member; i < words; i += size)
    store_once(reinterpret_cast<Word*>(begin + head) + i, Word{});
  if (member < head) begin[member] = std::byte{0};
  if (member < bytes - tail) begin[tail + member] = std::byte{0};
}

}  // namespace tilemoe::streaming
