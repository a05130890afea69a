// One wave chooses one token's experts by their keys, perhaps from within its best groups.
#pragma once

#include "op_kernel/routing/select.h"
#include "tiling/routing/router.h"

namespace tilemoe::router {

// A region of this wave's shared memory.
template <class T>
__device__ T* of_wave(const Tiling& tiling, Region<T> region) {
  return region.in(static_cast<std::byte*>(block::shared_base()) +
                   wave::index() * tiling.wave_bytes);
}

// The two largest of some keys, as selection::ordered gives them.
struct Leaders {
  uint32_t first = 0;
  uint32_t second = 0;

  __device__ void add(uint32_t key) {
    second = greatest(second, least(first, key));
    first = greatest(first, key);
  }

  // Every lane gets the leaders of its kLanes consecutive lanes.
  template <int kLanes>
  __device__ void pool() {
    TILEMOE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const uint32_t other_first = wave::shuffle(first, wave::lane() ^ distance);
      second = greatest(second, wave::shuffle(second, wave::lane() ^ distance));
      add(other_first);
    }
  }

  // Every lane gets the leaders of the whole wave, by two wave maxima.
  __device__ void pool_all() {
    const uint32_t top = wave::max(first);
    const bool holder = wave::lane() == wave::first(wave::ballot(first == top));
    second = wave::max(holder ? second : first);
    first = top;
  }
};

// `key(expert)` is as selection::ordered gives it. A group's key is its best expert's, or with
// `by_two` the sum of its best two. Each method gives lane j < topk the rank of the j-th expert.
template <class Rank, class Key>
class Chooser {
 public:
  __device__ Chooser(const Tiling& tiling, Key key, bool by_two)
      : tiling_(tiling), key_(key), by_two_(by_two) {}

  __device__ Rank of_few() const {
    return selection::best_of_few<Rank>(tiling_.experts, tiling_.topk,
                                        [&](int expert) { return rank(expert); });
  }

  __device__ Rank of_many() const {
    return selection::best_of<Rank>(tiling_.experts, tiling_.topk,
                                    [&](int expert) { return rank(expert); });
  }

  // For up to kSmallGroups groups of at most a wave's experts. Shared memory holds each group's
  // keys in a row. First a few lanes take each row, so that all groups are scored at once. Then
  // lane i takes expert i of each kept group, as its selection::Hand.
  __device__ Rank in_small_groups() const {
    constexpr int kTeam = wave::kSize / kSmallGroups;
    const int lane = wave::lane();
    const int size = tiling_.group_size;
    uint32_t* keys = of_wave(tiling_, tiling_.expert_keys);
    TILEMOE_UNROLL
    for (int group = 0; group < kSmallGroups; ++group) {
      const uint32_t mine = key_(least(group * size + lane, tiling_.experts - 1));
      keys[group * wave::kSize + lane] = group < tiling_.groups && lane < size ? mine : 0;
    }
    wave::sync();

    Leaders leaders;
    TILEMOE_UNROLL
    for (int i = 0; i < kSmallGroups / 4; ++i) {
      const Word word = reinterpret_cast<const Word*>(keys + lane * kSmallGroups)[i];
      TILEMOE_UNROLL
      for (const uint32_t part : word.parts) leaders.add(part);
    }
    leaders.pool<kTeam>();

    // Rows past the last group score as NaN and lose every tie.
    const uint32_t score = selection::ordered(group_key(leaders));
    int place = 0;
    TILEMOE_UNROLL
    for (int group = 0; group < kSmallGroups; ++group)
      place +=
          wave::broadcast(score, group * kTeam) + (group < lane / kTeam ? 1 : 0) > score ? 1 : 0;

    selection::Hand<Rank> hand;
    TILEMOE_UNROLL
    for (int i = 0; i < selection::kHandSize; ++i) {
      const int group = static_cast<unsigned>(wave::first(wave::ballot(place == i))) / kTeam;
      const Rank mine =
          selection::rank<Rank>(keys[group * wave::kSize + lane], group * size + lane);
      hand.ranks[i] = i < tiling_.kept_groups && lane < size ? mine : 0;
    }
    hand.sort();
    return hand.play(tiling_.topk);
  }

  __device__ Rank in_any_groups() const {
    if (tiling_.kept_groups == tiling_.groups) return of_many();
    const int size = tiling_.group_size;
    float* group_keys = of_wave(tiling_, tiling_.group_keys);
    for (int group = 0; group < tiling_.groups; ++group) {
      Leaders leaders;
      for (int member = wave::lane(); member < size; member += wave::kSize)
        leaders.add(key_(group * size + member));
      leaders.pool_all();
      if (wave::lane() == 0) group_keys[group] = group_key(leaders);
    }
    wave::sync();

    uint16_t* kept = of_wave(tiling_, tiling_.kept);
    selection::top(
        tiling_.groups, tiling_.kept_groups, [&](int group) { return group_keys[group]; },
        [&](int place, int group) { kept[place] = static_cast<uint16_t>(group); });
    wave::sync();

    return selection::best_of<Rank>(tiling_.kept_groups * size, tiling_.topk, [&](unsigned i) {
      return rank(kept[i / size] * size + i % size);
    });
  }

  // For a kernel that serves all sizes.
  __device__ Rank as_tiled() const {
    if (tiling_.small_groups) return in_small_groups();
    const bool few = tiling_.groups == 1 && tiling_.experts <= selection::kHandSize * wave::kSize;
    return few ? of_few() : in_any_groups();
  }

 private:
  __device__ Rank rank(int expert) const { return selection::rank<Rank>(key_(expert), expert); }

  __device__ float group_key(Leaders leaders) const {
    const float first = selection::key_of(leaders.first);
    return by_two_ && tiling_.group_size > 1 ? first + selection::key_of(leaders.second) : first;
  }

  const Tiling& tiling_;
  const Key key_;
  const bool by_two_;
};

}  // namespace tilemoe::router
