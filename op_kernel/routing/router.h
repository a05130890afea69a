// One wave routes one token, for topk_softmax, grouped_topk and biased_grouped_topk.
//
// Softmax and sigmoid keep the order of the logits, so without a bias the logits themselves are the
// keys. Either way, only the chosen experts are given weights.
#pragma once

#include "op_kernel/routing/chooser.h"
#include "tiling/arguments.h"

namespace tilemoe::router {

// exp(logit - top), except that equal infinities are equally likely and NaN is impossible.
__device__ inline float relative_odds(float logit, float top) {
  if (logit < top) return fast_exp(logit - top);
  return logit == top ? 1.0F : 0.0F;
}

__device__ inline float weight_of(float score, float total, const Tiling& tiling) {
  return score / (total + 1e-20F) * tiling.scaling;
}

struct Route {
  static constexpr int32_t kNoExpert = -1;

  int32_t expert = kNoExpert;
  float weight = 0;
};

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

  __device__ auto choose() const {
    const auto key_of = [this](unsigned expert) { return key(expert); };
    return Chooser<Rank, decltype(key_of)>(tiling_, key_of, kBiased);
  }

  // Lane j < topk gets the token's j-th route.
  __device__ Route route(Rank choice) const {
    const bool chose = wave::lane() < tiling_.topk;
    const int expert = chose ? selection::index_of(choice) : 0;
    const float mine = logit(expert);

    float score = mine == mine ? sigmoid(mine) : 0.0F;
    float total = 1.0F;
    if (!kBiased && tiling_.softmax) {
      // The best expert of all is in the best group, so the first choice is the row's maximum.
      const float top = wave::broadcast(mine, 0);
      score = relative_odds(mine, top);
      if (!tiling_.renormalize) total = sum_of_odds(top);
    }
    if (tiling_.renormalize) total = wave::sum(chose ? score : 0.0F);
    return {expert, weight_of(score, total, tiling_)};
  }

  __device__ void write(Rank choice, Strided<float> weights, Strided<int32_t> ids) const {
    const auto [expert, weight] = route(choice);
    if (!writes()) return;
    weights.row(token_)[wave::lane()] = weight;
    ids.row(token_)[wave::lane()] = expert;
  }

 private:
  // A token's logits. The offset is in bytes, so that the compiler does not repeat the
  // multiplication for every expert.
  __device__ static const Logit* row_of(Strided<const void> logits, unsigned token) {
    return reinterpret_cast<const Logit*>(static_cast<const std::byte*>(logits.data) +
                                          token * (logits.row_stride * sizeof(Logit)));
  }

  __device__ float logit(unsigned expert) const { return to_float(logits_[expert]); }

  __device__ uint32_t key(unsigned expert) const {
    if constexpr (kBiased) {
      return selection::ordered(sigmoid(logit(expert)) + to_float(bias_[expert]));
    } else {
      return selection::ordered(logit(expert));
    }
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
