// Copying rows at memory speed, whatever their size and alignment.
#pragma once

#include "op_kernel/platform/loops.h"
#include "tiling/arguments.h"
#include "tiling/pieces.h"

namespace tilemoe {

// A matrix as rows of bytes. Byte is std::byte or const std::byte.
template <class Byte>
struct Rows {
  Byte* data;
  int64_t pitch;

  __device__ Byte* operator[](int64_t row) const { return data + row * pitch; }

  // Every row's address is a multiple of the lowest bit set here.
  __device__ uint64_t alignment() const {
    return reinterpret_cast<uintptr_t>(data) | static_cast<uint64_t>(pitch);
  }
};

template <class T>
__device__ auto rows_of(Strided<T> tensor, int itemsize) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return Rows<Byte>{static_cast<Byte*>(tensor.data), tensor.row_stride * itemsize};
}

// As wave::prefetch, for the whole words that hold any range of bytes.
__device__ inline void prefetch_bytes(const void* from, int bytes) {
  const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % sizeof(Word));
  if (bytes > 0)
    wave::prefetch(static_cast<const std::byte*>(from) - skew,
                   round_up(skew + bytes, Pieces::kWordBytes));
}

// A thread discards the whole lines within any range of bytes.
__device__ inline void discard_bytes(const std::byte* from, int bytes) {
  const auto skipped = static_cast<int>(-reinterpret_cast<uintptr_t>(from) % kLineBytes);
  for (const int line : Stride<int>{skipped, bytes - kLineBytes + 1, kLineBytes})
    discard_line(from + line);
}

// Calls `work(Unit{})` with the widest unit that `alignment` allows.
template <class Work>
__device__ void with_widest_unit(uint64_t alignment, Work work) {
  if (alignment % sizeof(Word) == 0) {
    work(Word{});
  } else if (alignment % sizeof(uint32_t) == 0) {
    work(uint32_t{});
  } else {
    work(uint8_t{});
  }
}

// A wave reads a piece once and writes it to any number of places: `targets(store)` calls
// `store(to)` for each. All its loads are in flight before `targets` runs.
template <class Unit, int kWords = kCopyDepth, class Targets>
__device__ void copy_piece(const std::byte* from, int bytes, Targets targets) {
  constexpr int kDepth = sizeof(Unit) == sizeof(Word) ? kWords : 4;
  const int count = bytes / static_cast<int>(sizeof(Unit));
  for (const int base : Stride<int>{0, count, kDepth * wave::kSize}) {
    const int first = base + wave::lane();
    const int left = count - first;
    const Unit* source = reinterpret_cast<const Unit*>(from) + first;
    Unit units[kDepth]{};
    TILEMOE_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (i * wave::kSize < left) units[i] = load_once(source + i * wave::kSize);
    }
    targets([&](std::byte* to) {
      Unit* target = reinterpret_cast<Unit*>(to) + first;
      TILEMOE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i * wave::kSize < left) store_once(target + i * wave::kSize, units[i]);
      }
    });
  }
}

// As copy_piece, for at most kWords aligned words a lane. With no loop, and one address for all of
// a lane's words, it needs few registers beside theirs.
template <int kWords, class Targets>
__device__ void copy_words(const std::byte* from, int bytes, Targets targets) {
  const int left = bytes / Pieces::kWordBytes - wave::lane();
  const Word* source = computed_once(reinterpret_cast<const Word*>(from) + wave::lane());
  Word words[kWords]{};
  TILEMOE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    if (i * wave::kSize < left) words[i] = load_once(source + i * wave::kSize);
  }
  targets([&](std::byte* to) {
    Word* target = computed_once(reinterpret_cast<Word*>(to) + wave::lane());
    TILEMOE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (i * wave::kSize < left) store_once(target + i * wave::kSize, words[i]);
    }
  });
}

struct RowCopy {
  const std::byte* from;
  std::byte* to;
};

// The grid makes `count` copies of a row each, as `copy(i)` describes them.
template <class Copy>
__device__ void copy_rows(int count, const Pieces& pieces, uint64_t alignment, Copy copy) {
  with_widest_unit(alignment | pieces.row_bytes, [&](auto unit) {
    for (const int item : grid::by_wave(count * pieces.per_row)) {
      const RowCopy row = copy(item / pieces.per_row);
      const int piece = item % pieces.per_row;
      const int offset = pieces.offset(piece);
      copy_piece<decltype(unit)>(row.from + offset, pieces.bytes(piece),
                                 [&](auto store) { store(row.to + offset); });
    }
  });
}

}  // namespace tilemoe
