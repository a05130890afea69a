// One wave routes one token, with every option of topk_route decided at run time.
//
// The options would put branches between the selection's loads, so the wave first writes all keys
// to shared memory, with many loads in flight. For what router.h can do, it gives the same bits.
#pragma once

#include <cfloat>

#include "op_kernel/platform/loops.h"
#include "op_kernel/routing/router.h"

namespace tilemoe::router {

// All but the logits may be null.
struct Inputs {
  Strided<const void> logits;
  const void* bias;
  const void* expert_scale;
  Strided<const void> given_ids;
  const void* token_ids;
  const bool* padding;
  const int32_t* num_tokens;
};

class GeneralRouter {
 public:
  static constexpr int32_t kNoExpert = Route::kNoExpert;

  __device__ GeneralRouter(const Tiling& tiling, const Inputs& inputs)
      : tiling_(tiling), options_(tiling.options), inputs_(inputs) {}

  __device__ int token() const { return token_; }
  __device__ bool writes() const { return token_ < tiling_.tokens && wave::lane() < tiling_.topk; }

  // Lane j < topk gets the token's j-th route.
  __device__ Route route() const {
    if (!is_live()) return {};
    const bool given = inputs_.given_ids.data != nullptr || inputs_.token_ids != nullptr;
    const bool needs_row = tiling_.softmax && (!tiling_.renormalize || keys_are_scores());
    const Softmax softmax = needs_row ? softmax_of_row() : Softmax{};
    const int32_t expert = given ? given_expert() : chosen_expert(softmax);
    return {expert, weight(expert, softmax)};
  }

 private:
  static constexpr int kLoadsInFlight = 8;

  struct Softmax {
    float top = 0;    // The largest logit.
    float total = 1;  // The sum of the odds against that.
  };

  // An element's bits, which are loaded well before they are converted.
  __device__ static uint32_t load(const void* data, DType dtype, int64_t i) {
    return dtype == DType::kFloat32 ? static_cast<const uint32_t*>(data)[i]
                                    : static_cast<const uint16_t*>(data)[i];
  }

  __device__ static float value(uint32_t bits, DType dtype) {
    if (dtype == DType::kFloat16) return to_float(Half{static_cast<uint16_t>(bits)});
    return bit_cast<float>(dtype == DType::kBFloat16 ? bits << 16 : bits);
  }

  __device__ bool is_live() const {
    return token_ < tiling_.tokens && (inputs_.padding == nullptr || !inputs_.padding[token_]) &&
           (inputs_.num_tokens == nullptr || token_ < *inputs_.num_tokens);
  }

  __device__ uint32_t load_logit(int expert) const {
    return load(inputs_.logits.data, options_.logits, token_ * inputs_.logits.row_stride + expert);
  }

  __device__ float capped(uint32_t bits) const {
    const float logit = value(bits, options_.logits);
    const float cap = options_.logit_cap;
    return cap > 0 ? cap * tanhf(logit * fast_reciprocal(cap)) : logit;
  }

  template <class Use>
  __device__ void for_each_logit(Use use) const {
    load_ahead<kLoadsInFlight>(
        wave::by_lane(tiling_.experts), [&](int expert) { return load_logit(expert); },
        [&](int /*expert*/, uint32_t bits) { use(capped(bits)); });
  }

  __device__ static float wave_largest(uint32_t order) {
    return selection::key_of(wave::max(order));
  }

  __device__ Softmax softmax_of_row() const {
    uint32_t largest = 0;
    for_each_logit([&](float logit) { largest = greatest(largest, selection::ordered(logit)); });
    const float top = wave_largest(largest);
    float sum = 0;
    for_each_logit([&](float logit) { sum += relative_odds(logit, top); });
    return {top, wave::sum(sum)};
  }

  // A softmax's is yet to be divided by its total. NaN stays NaN.
  __device__ float score(float logit, float top) const {
    if (options_.scoring == Scoring::kSigmoid) return sigmoid(logit);
    if (tiling_.softmax) return logit == logit ? relative_odds(logit, top) : logit;
    // Above 20, softplus is the identity in float32.
    return sqrtf(logit > 20 ? least(logit, FLT_MAX) : log1pf(fast_exp(logit)));
  }

  // Every scoring function keeps the order of the logits, so scores are needed only to be added.
  __device__ bool keys_are_scores() const {
    return inputs_.bias != nullptr ? !options_.bias_on_logits : options_.groups_by_two;
  }

  __device__ int32_t chosen_expert(Softmax softmax) const {
    struct Loaded {
      uint32_t logit;
      uint32_t bias;
    };
    uint32_t* keys = of_wave(tiling_, tiling_.all_keys);
    const bool biased = inputs_.bias != nullptr;
    const float share = tiling_.softmax ? 1 / softmax.total : 1;
    load_ahead<kLoadsInFlight>(
        wave::by_lane(tiling_.experts),
        [&](int expert) {
          return Loaded{load_logit(expert), biased ? load(inputs_.bias, options_.bias, expert) : 0};
        },
        [&](int expert, Loaded loaded) {
          const float key = keys_are_scores() ? score(capped(loaded.logit), softmax.top) * share
                            : biased          ? capped(loaded.logit)
                                              : value(loaded.logit, options_.logits);
          keys[expert] = selection::ordered(key + value(loaded.bias, options_.bias));
        });
    wave::sync();

    const auto key_of = [keys](unsigned expert) { return keys[expert]; };
    const uint64_t choice =
        Chooser<uint64_t, decltype(key_of)>(tiling_, key_of, options_.groups_by_two).as_tiled();
    return wave::lane() < tiling_.topk ? selection::index_of(choice) : kNoExpert;
  }

  __device__ int32_t given_expert() const {
    const int64_t row = inputs_.token_ids == nullptr
                            ? token_
                            : Ids{{inputs_.token_ids, 1, 0}, options_.wide_token_ids}(token_, 0);
    if (wave::lane() >= tiling_.topk || row < 0 || row >= options_.given_rows) return kNoExpert;
    const int64_t id = Ids{inputs_.given_ids, options_.wide_given_ids}(row, wave::lane());
    return id >= 0 && id < tiling_.experts ? static_cast<int32_t>(id) : kNoExpert;
  }

  __device__ float weight(int32_t expert, Softmax softmax) const {
    const bool routed = expert != kNoExpert;
    const float logit = capped(load_logit(routed ? expert : 0));
    const bool counts = routed && logit == logit;
    // A renormalised softmax is that of the chosen logits alone.
    if (tiling_.softmax && tiling_.renormalize)
      softmax.top = wave_largest(counts ? selection::ordered(logit) : 0);
    const float mine = counts ? score(logit, softmax.top) : 0;
    const float weight =
        weight_of(mine, tiling_.renormalize ? wave::sum(mine) : softmax.total, tiling_);
    if (!routed || inputs_.expert_scale == nullptr) return weight;
    const DType dtype = options_.expert_scale;
    return weight * value(load(inputs_.expert_scale, dtype, expert), dtype);
  }

  const Tiling& tiling_;
  const Options& options_;
  const Inputs inputs_;
  const int token_ = block::index() * wave::count() + wave::index();
};

}  // namespace tilemoe::router
