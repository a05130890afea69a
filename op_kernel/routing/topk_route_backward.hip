// A wave takes a token, and lane j its j-th route.
//
// Let p be a route's score over the total that divides it, and g the gradient of p. The route gives
// its own logit p × (g - Σ g × p) × slope, where the slope is that of the score's logarithm, and
// the sum is there only if the weights were renormalised. A softmax that was not renormalised has
// its total over all experts, each of which therefore loses its probability × Σ g × p.
#include "tiling/routing/topk_route_backward.h"

#include <cfloat>

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"
#include "op_kernel/routing/router.h"
#include "op_kernel/vectors.h"

namespace tilemoe::ops::topk_route_backward {
namespace {

using router::relative_odds;
using router::Scoring;

__device__ float element(const void* data, DType dtype, int64_t i) {
  return with_float_type(
      dtype, [&](auto type) { return to_float(static_cast<const decltype(type)*>(data)[i]); });
}

struct Score {
  float value = 0;
  float slope = 0;  // Of its logarithm.
};

class TokenGradient {
 public:
  __device__ TokenGradient(const Tensors& t, const Tiling& tiling, int token)
      : t_(t), tiling_(tiling), token_(token) {}

  __device__ void write(float* scale_terms) const {
    const int lane = wave::lane();
    const int64_t id = lane < tiling_.topk ? Ids{t_.topk_ids, tiling_.wide_ids}(token_, lane) : -1;
    const int expert = id >= 0 && id < tiling_.experts ? static_cast<int>(id) : -1;
    const float mine = expert < 0 ? NAN : logit(expert);
    const bool counts = mine == mine;

    const bool over_row = tiling_.scoring == Scoring::kSoftmax && !tiling_.renormalize;
    const float top = selection::key_of(wave::max(over_row ? largest() : selection::ordered(mine)));
    const Score score = counts ? score_of(mine, top) : Score{};
    const float total = tiling_.renormalize ? wave::sum(score.value) : over_row ? odds(top) : 1;
    const float per_total = 1 / (total + 1e-20F);
    const float p = score.value * per_total;

    float g = counts ? t_.grad_topk_weights(token_, lane) * tiling_.scaling : 0;
    if (t_.grad_expert_scale != nullptr && lane < tiling_.topk)
      scale_terms[token_ * tiling_.topk + lane] = g * p;
    if (counts && t_.expert_scale != nullptr)
      g *= element(t_.expert_scale, tiling_.expert_scale, expert);
    const float mean = wave::sum(g * p);
    const float own = p * score.slope * (tiling_.renormalize ? g - mean : g);

    for (const int first : Stride<int>{0, tiling_.experts, wave::kSize}) {
      const int column = first + lane;
      const float z = logit(least(column, tiling_.experts - 1));
      float sum = over_row ? -relative_odds(z, top) * per_total * mean : 0;
      for (const int j : one_by_one(tiling_.topk)) {
        const float term = wave::broadcast(own, j);
        if (wave::broadcast(expert, j) == column) sum += term;
      }
      if (column < tiling_.experts) store(column, z == z ? sum * slope_of_cap(z) : 0);
    }
  }

 private:
  // After the cap.
  __device__ float logit(int expert) const {
    const float z = element(t_.logits.data, tiling_.logits, token_ * t_.logits.row_stride + expert);
    const float cap = tiling_.logit_cap;
    return cap > 0 ? cap * tanhf(z * fast_reciprocal(cap)) : z;
  }

  __device__ float slope_of_cap(float capped) const {
    const float ratio = tiling_.logit_cap > 0 ? capped / tiling_.logit_cap : 0;
    return 1 - ratio * ratio;
  }

  // Of the lane's logits, as selection::ordered gives it.
  __device__ uint32_t largest() const {
    uint32_t order = 0;
    for (const int expert : wave::by_lane(tiling_.experts))
      order = greatest(order, selection::ordered(logit(expert)));
    return order;
  }

  __device__ float odds(float top) const {
    float sum = 0;
    for (const int expert : wave::by_lane(tiling_.experts))
      sum += relative_odds(logit(expert), top);
    return wave::sum(sum);
  }

  __device__ Score score_of(float z, float top) const {
    if (tiling_.scoring == Scoring::kSoftmax) return {relative_odds(z, top), 1};
    if (tiling_.scoring == Scoring::kSigmoid) return {sigmoid(z), sigmoid(-z)};
    // In float32, softplus is the identity above 20, and equals the sigmoid below -20.
    const float softplus = z > 20 ? least(z, FLT_MAX) : log1pf(fast_exp(z));
    return {sqrtf(softplus), z < -20 ? 0.5F : 0.5F * sigmoid(z) / softplus};
  }

  __device__ void store(int expert, float value) const {
    with_float_type(tiling_.logits, [&](auto type) {
      using Logit = decltype(type);
      t_.grad_logits.as<Logit>().row(token_)[expert] = from_float<Logit>(value);
    });
  }

  const Tensors& t_;
  const Tiling& tiling_;
  const int token_;
};

TILEMOE_KERNEL(streaming::kThreads)
void of_logits(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int token : grid::by_wave(tiling.tokens))
    TokenGradient(t, tiling, token).write(tiling.scale_terms.in(context.workspace));
}

// A wave takes an expert, and looks through all routes for its own.
TILEMOE_KERNEL(streaming::kThreads)
void of_scales(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const float* terms = tiling.scale_terms.in(context.workspace);
  const Ids ids{t.topk_ids, tiling.wide_ids};
  for (const int expert : grid::by_wave(tiling.experts)) {
    float sum = 0;
    for (const int route : wave::by_lane(tiling.tokens * tiling.topk)) {
      if (ids(route / tiling.topk, route % tiling.topk) == expert) sum += terms[route];
    }
    sum = wave::sum(sum);
    if (wave::lane() == 0) t.grad_expert_scale[expert] = sum;
  }
}

const RegisterKernels kKernels(kOp, {
                                        {kAny, kernel_entry<of_logits>(), kTokens},
                                        {kAny, kernel_entry<of_scales>(), kExperts},
                                    });

}  // namespace
}  // namespace tilemoe::ops::topk_route_backward
