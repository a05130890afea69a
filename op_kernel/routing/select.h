// The selection behind every top-k. A wave finds the best candidates in descending order of their
// keys; the lowest index wins a tie, -0 equals 0, and NaN comes after -inf.
//
// A candidate's key and index make one integer, its rank, so that no two are equal and larger is
// better. Each lane keeps its best four ranks in registers, in order. A round takes the largest of
// the lanes' first ranks, and the lane that held it moves its list up. If a lane had more
// candidates and wins four times, which is rare, all lanes look again below the last winner.
//
// Whole waves call these functions, with the same counts in every lane.
#pragma once

#include "op_kernel/platform/math.h"

namespace tilemoe::selection {

// Integers in the order of the keys, with NaN as 0.
__device__ inline uint32_t ordered(float key) {
  const auto bits = bit_cast<uint32_t>(key + 0.0F);
  const auto sign = static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31);
  return key == key ? bits ^ (sign | 0x80000000) : 0;
}

__device__ inline float key_of(uint32_t order) {
  return bit_cast<float>(order >> 31 != 0 ? order ^ 0x80000000 : ~order);
}

// A rank is a uint64_t, or a uint32_t for keys that were 16-bit floats: those leave room for an
// index in their low bits. Rank 0 stands for no candidate.
inline constexpr uint32_t kShortIndexMask = 8191;

template <class Key>
using RankFor = std::conditional_t<sizeof(Key) == 2, uint32_t, uint64_t>;

template <class Rank>
__device__ inline Rank rank(uint32_t order, int index) {
  const uint32_t earliness = ~static_cast<uint32_t>(index);
  if constexpr (sizeof(Rank) == 8) {
    return uint64_t{order} << 32 | earliness;
  } else {
    return (order & ~kShortIndexMask) | (earliness & kShortIndexMask);
  }
}

__device__ inline int index_of(uint64_t rank) { return static_cast<int>(~rank & 0x7fffffff); }
__device__ inline int index_of(uint32_t rank) { return static_cast<int>(~rank & kShortIndexMask); }

// Above every candidate.
template <class Rank>
inline constexpr Rank kUnknown = ~Rank{0};

inline constexpr int kHandSize = 4;

// One lane's best ranks, in registers. sort() is a sorting network.
template <class Rank>
struct Hand {
  Rank ranks[kHandSize] = {};

  __device__ void sort() {
    order(ranks[0], ranks[1]);
    order(ranks[2], ranks[3]);
    order(ranks[0], ranks[2]);
    order(ranks[1], ranks[3]);
    order(ranks[1], ranks[2]);
  }

  // Keeps the best of two sorted hands. It is a bitonic merge: the maxima of one against the other
  // reversed are the best four, in an order that falls and then rises.
  __device__ void absorb(const Hand& other) {
    TILEMOE_UNROLL
    for (int i = 0; i < kHandSize; ++i)
      ranks[i] = greatest(ranks[i], other.ranks[kHandSize - 1 - i]);
    order(ranks[0], ranks[2]);
    order(ranks[1], ranks[3]);
    order(ranks[0], ranks[1]);
    order(ranks[2], ranks[3]);
  }

  // If this lane holds the winner, its ranks move up and `filler` follows them.
  __device__ void retire(Rank winner, Rank filler) {
    const bool won = static_cast<uint32_t>(ranks[0]) == static_cast<uint32_t>(winner);
    TILEMOE_UNROLL
    for (int i = 0; i < kHandSize; ++i) {
      // Without these copies clang selects between addresses, and the hand goes to scratch memory.
      const Rank stays = ranks[i];
      const Rank follows = i + 1 < kHandSize ? ranks[i + 1] : filler;
      ranks[i] = won ? follows : stays;
    }
  }

  // For sorted hands that hold all the candidates: lane j < k gets the j-th best, and the others 0.
  __device__ Rank play(int k) {
    Rank mine = 0;
    for (int j = 0; j < k; ++j) {
      const Rank winner = wave::max(ranks[0]);
      if (wave::lane() == j) mine = winner;
      retire(winner, 0);
    }
    return mine;
  }

 private:
  // Compare and swap. For 64-bit ranks, XOR gives the smaller without a second comparison.
  __device__ static void order(Rank& first, Rank& second) {
    const Rank larger = greatest(first, second);
    second = sizeof(Rank) == 4 ? least(first, second) : first ^ second ^ larger;
    first = larger;
  }
};

// A sorted hand of the candidates from `first` on. Lanes past the end ask for the last candidate,
// so that no branch keeps one load waiting for another.
template <class Rank, class RankOf>
__device__ inline Hand<Rank> deal(int first, int count, RankOf rank_of) {
  Hand<Rank> hand;
  TILEMOE_UNROLL
  for (int i = 0; i < kHandSize; ++i) {
    const int candidate = first + i * wave::kSize + wave::lane();
    const Rank rank = rank_of(least(candidate, count - 1));
    hand.ranks[i] = candidate < count ? rank : 0;
  }
  hand.sort();
  return hand;
}

// Lane j < k gets the j-th best of `rank_of(0)` to `rank_of(count - 1)`, for k up to wave::kSize
// and count up to kHandSize × wave::kSize.
template <class Rank, class RankOf>
__device__ inline Rank best_of_few(int count, int k, RankOf rank_of) {
  return deal<Rank>(0, count, rank_of).play(k);
}

// As best_of_few for any count, among the ranks below `ceiling`.
template <class Rank, class RankOf>
__device__ inline Rank best_of(int count, int k, RankOf rank_of, Rank ceiling = kUnknown<Rank>) {
  constexpr int kDealt = kHandSize * wave::kSize;
  const auto remaining = [&](int candidate) {
    const Rank rank = rank_of(candidate);
    return rank < ceiling ? rank : 0;
  };
  Rank mine = 0;
  for (int j = 0; j < k;) {
    Hand<Rank> hand = deal<Rank>(0, count, remaining);
    for (int first = kDealt; first < count; first += kDealt)
      hand.absorb(deal<Rank>(first, count, remaining));
    for (; j < k; ++j) {
      const Rank winner = wave::max(hand.ranks[0]);
      if (winner == kUnknown<Rank>) break;
      if (wave::lane() == j) mine = winner;
      hand.retire(winner, kUnknown<Rank>);
      ceiling = winner;
    }
  }
  return mine;
}

// For any k up to count: lane j % wave::kSize calls `take(j, index)` with the index of the j-th
// largest float of `key(0)` to `key(count - 1)`. Neither function may use a wave collective.
template <class Key, class Take>
__device__ inline void top(int count, int k, Key key, Take take) {
  const auto rank_of = [&](int index) { return rank<uint64_t>(ordered(key(index)), index); };
  uint64_t ceiling = kUnknown<uint64_t>;
  for (int done = 0; done < k; done += wave::kSize) {
    const uint64_t mine = best_of(count, least(k - done, int{wave::kSize}), rank_of, ceiling);
    if (done + wave::lane() < k) take(done + wave::lane(), index_of(mine));
    if (done + wave::kSize < k) ceiling = wave::broadcast(mine, wave::kSize - 1);
  }
}

}  // namespace tilemoe::selection
