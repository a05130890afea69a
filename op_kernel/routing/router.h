// One wave routes one token, for topk_softmax, grouped_topk and biased_grouped_topk.
//
// Softmax and sigmoid keep the order of the logits, so without a bias the logits themselves are the
// keys. Either way, only the chosen experts are given weights.
#pragma once

#include "op_kernel/routing/select.h"
#include "tiling/arguments.h"
#include "tiling/routing/router.h"

namespace tilemoe::router {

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

// Each `choose` function gives lane j < topk the rank, as in select.h, of the token's j-th expert.
template <class Logit, class Bias = void>
class Router {
  static constexpr bool kBiased = !std::is_void_v<Bias>;
  using Rank = selection::RankFor<std::conditional_t<kBiased, float, Logit>>;

 public:
  // A wave past the last token repeats it and writes nothing. Leaving early would make the compiler
  // guard every collective against divergence.
  __device__ Router(const Tiling& tiling, Strided<const void> logits, const void* bias = nullptr)
      : tiling_(tiling),
        token_(block::index() * wave::count() + wave::index()),
        logits_(row_of(logits, least(token_, tiling.tokens - 1))),
        bias_(static_cast<const Bias*>(bias)) {}

  __device__ int token() const { return token_; }
  __device__ bool writes() const { return token_ < tiling_.tokens && wave::lane() < tiling_.topk; }

  __device__ Rank choose_of_few() const {
    return selection::best_of_few<Rank>(tiling_.experts, tiling_.topk,
                                        [&](int expert) { return rank(expert); });
  }

  __device__ Rank choose_of_many() const {
    return selection::best_of<Rank>(tiling_.experts, tiling_.topk,
                                    [&](int expert) { return rank(expert); });
  }

  // For up to kSmallGroups groups of at most a wave's experts. Shared memory holds each group's
  // keys in a row. First a few lanes take each row, so that all groups are scored at once. Then
  // lane i takes expert i of each kept group, as its selection::Hand.
  __device__ Rank choose_in_small_groups() const {
    constexpr int kTeam = wave::kSize / kSmallGroups;
    const int lane = wave::lane();
    const int size = tiling_.group_size;
    uint32_t* keys = shared(tiling_.expert_keys);
    TILEMOE_UNROLL
    for (int group = 0; group < kSmallGroups; ++group) {
      const uint32_t mine = key(least(group * size + lane, tiling_.experts - 1));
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
      place += wave::shuffle(score, group * kTeam) + (group < lane / kTeam ? 1 : 0) > score ? 1 : 0;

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

  __device__ Rank choose_in_any_groups() const {
    if (tiling_.kept_groups == tiling_.groups) return choose_of_many();
    const int size = tiling_.group_size;
    float* group_keys = shared(tiling_.group_keys);
    for (int group = 0; group < tiling_.groups; ++group) {
      Leaders leaders;
      for (int member = wave::lane(); member < size; member += wave::kSize)
        leaders.add(key(group * size + member));
      leaders.pool_all();
      if (wave::lane() == 0) group_keys[group] = group_key(leaders);
    }
    wave::sync();

    uint16_t* kept = shared(tiling_.kept);
    selection::top(
        tiling_.groups, tiling_.kept_groups, [&](int group) { return group_keys[group]; },
        [&](int place, int group) { kept[place] = static_cast<uint16_t>(group); });
    wave::sync();

    return selection::best_of<Rank>(tiling_.kept_groups * size, tiling_.topk, [&](unsigned i) {
      return rank(kept[i / size] * size + i % size);
    });
  }

  __device__ void write(Rank choice, Strided<float> weights, Strided<int32_t> ids) const {
    const bool chose = wave::lane() < tiling_.topk;
    const int expert = chose ? selection::index_of(choice) : 0;
    const float mine = logit(expert);

    float score = mine == mine ? sigmoid(mine) : 0.0F;
    float total = 1.0F;
    if (!kBiased && tiling_.softmax) {
      // The best expert of all is in the best group, so the first choice is the row's maximum.
      const float top = wave::shuffle(mine, 0);
      score = relative_odds(mine, top);
      if (!tiling_.renormalize) total = sum_of_odds(top);
    }
    if (tiling_.renormalize) total = wave::sum(chose ? score : 0.0F);

    if (!writes()) return;
    weights.row(token_)[wave::lane()] = score / (total + 1e-20F) * tiling_.scaling;
    ids.row(token_)[wave::lane()] = expert;
  }

 private:
  // A token's logits. The offset is in bytes, so that the compiler does not repeat the
  // multiplication for every expert.
  __device__ static const Logit* row_of(Strided<const void> logits, unsigned token) {
    return reinterpret_cast<const Logit*>(static_cast<const std::byte*>(logits.data) +
                                          token * (logits.row_stride * sizeof(Logit)));
  }

  template <class T>
  __device__ T* shared(Region<T> region) const {
    return region.in(static_cast<std::byte*>(block::shared_base()) +
                     wave::index() * tiling_.wave_bytes);
  }

  __device__ float logit(unsigned expert) const { return to_float(logits_[expert]); }

  __device__ uint32_t key(unsigned expert) const {
    if constexpr (kBiased) {
      return selection::ordered(sigmoid(logit(expert)) + to_float(bias_[expert]));
    } else {
      return selection::ordered(logit(expert));
    }
  }

  __device__ Rank rank(int expert) const { return selection::rank<Rank>(key(expert), expert); }

  __device__ float group_key(Leaders leaders) const {
    const float first = selection::key_of(leaders.first);
    return kBiased && tiling_.group_size > 1 ? first + selection::key_of(leaders.second) : first;
  }

  // exp(logit - top), except that equal infinities are equally likely and NaN is impossible.
  __device__ static float relative_odds(float logit, float top) {
    if (logit < top) return fast_exp(logit - top);
    return logit == top ? 1.0F : 0.0F;
  }

  __device__ float sum_of_odds(float top) const {
    float sum = 0.0F;
    for (int expert = wave::lane(); expert < tiling_.experts; expert += wave::kSize)
      sum += relative_odds(logit(expert), top);
    return wave::sum(sum);
  }

  const Tiling& tiling_;
  const int token_;
  const Logit* logits_;
  const Bias* bias_;
};

}  // namespace tilemoe::router
