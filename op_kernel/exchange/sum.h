// Combine's weighted sum of a token's rows, in fp32. Each lane supplies one row and its weight.
#pragma once

#include "op_kernel/platform/loops.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe {

// The sum, in top-k order, of the weights of the token's routes to this lane's rank.
__device__ inline float weight_of_rank(float own_weight, int rank, int topk) {
  float total = 0;
  for (const int k : one_by_one(topk)) {
    const float weight = wave::broadcast(own_weight, k);
    if (wave::broadcast(rank, k) == rank) total += weight;
  }
  return total;
}

struct Addend {
  const std::byte* piece;
  float weight;
};

// A wave sums the addends that the lanes in `carriers` hold, lowest lane first. The loads of kRows
// rows are in flight at once.
template <class T, int kRows, class Unit>
__device__ void sum_units(wave::Mask carriers, Addend addend, std::byte* out, int bytes) {
  using Values = Floats<T, Unit>;
  const int count = bytes / static_cast<int>(sizeof(Unit));
  for (const int base : Stride<int>{0, count, kSumDepth * wave::kSize}) {
    const auto at = [&](int i) { return base + i * wave::kSize + wave::lane(); };
    Values sums[kSumDepth]{};
    for (wave::Mask to_load = carriers, to_add = carriers; to_add != 0;) {
      Unit units[kRows][kSumDepth];
      TILEMOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (to_load == 0) break;
        const auto* from = reinterpret_cast<const Unit*>(
            as_global(wave::broadcast(addend.piece, wave::first(to_load))));
        to_load &= to_load - 1;
        TILEMOE_UNROLL
        for (int i = 0; i < kSumDepth; ++i) units[row][i] = at(i) < count ? from[at(i)] : Unit{};
      }
      TILEMOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (to_add == 0) break;
        const float weight = wave::broadcast(addend.weight, wave::first(to_add));
        to_add &= to_add - 1;
        TILEMOE_UNROLL
        for (int i = 0; i < kSumDepth; ++i)
          sums[i].add_scaled(weight, Values::unpack(units[row][i]));
      }
    }
    TILEMOE_UNROLL
    for (int i = 0; i < kSumDepth; ++i) {
      if (at(i) < count) reinterpret_cast<Unit*>(out)[at(i)] = sums[i].pack();
    }
  }
}

// sum_units with 16-byte accesses if `alignment` allows, or else element by element.
template <class T, int kRows>
__device__ void sum_piece(wave::Mask carriers, Addend addend, std::byte* out, int bytes,
                          uint64_t alignment) {
  if (alignment % sizeof(Word) == 0) {
    sum_units<T, kRows, Word>(carriers, addend, out, bytes);
  } else {
    sum_units<T, kRows, T>(carriers, addend, out, bytes);
  }
}

}  // namespace tilemoe
