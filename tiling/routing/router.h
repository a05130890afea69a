// What all top-k ops share: a wave routes a token.
#pragma once

#include <cstdint>

#include "tiling/arena.h"
#include "tiling/dtype.h"
#include "tiling/plan.h"

namespace tilemoe::router {

// The `small` tiling keys take this many groups. Their other bounds, and that of the `few` keys,
// are the candidates that a wave of 32 holds in registers, at four a lane (selection::Hand).
inline constexpr int32_t kSmallGroups = 8;

inline constexpr int32_t kMaxThreads = 512;

enum class Scoring : int32_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// What only the general router reads. topk_route.yaml says what each means.
struct Options {
  Scoring scoring;
  bool bias_on_logits;
  bool groups_by_two;
  float logit_cap;
  int64_t given_rows;

  DType logits;
  DType bias = DType::kFloat32;
  DType expert_scale = DType::kFloat32;
  bool wide_given_ids;
  bool wide_token_ids;
};

struct Problem {
  int64_t tokens;
  int64_t experts;
  int64_t topk;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool small_groups = false;  // The tiling key is a `small` one.
  bool softmax = true;
  bool renormalize;
  double scaling = 1;
  bool general = false;  // Whether it is for the general router.
  Options options{};
};

struct Tiling {
  int32_t tokens;
  int32_t experts;
  int32_t topk;
  int32_t groups;
  int32_t group_size;
  int32_t kept_groups;
  bool small_groups;
  bool softmax;
  bool renormalize;
  float scaling;

  // Each wave has `wave_bytes` of shared memory, and these regions lie within that.
  int32_t wave_bytes;
  Region<uint32_t> expert_keys;  // [kSmallGroups, wave], for small groups
  Region<float> group_keys;      // [groups], for others
  Region<uint16_t> kept;         // [kept_groups], for others
  Region<uint32_t> all_keys;     // [experts], for the general router

  Options options;
};

// A cap on a value, from an attribute. 0 is none.
float checked_cap(const char* name, double cap);

// From an op's attribute scoring_func.
template <class ScoringFunc>
Scoring scoring_of(ScoringFunc func) {
  if (func == ScoringFunc::kSoftmax) return Scoring::kSoftmax;
  return func == ScoringFunc::kSigmoid ? Scoring::kSigmoid : Scoring::kSqrtSoftplus;
}

// From a call of an op that includes common/router.yaml.
template <class Call>
Problem general_problem(const Call& call) {
  const Scoring scoring = scoring_of(call.scoring_func);
  return {
      .tokens = call.T,
      .experts = call.R,
      .topk = call.topk,
      .groups = call.num_expert_group,
      .kept_groups = call.topk_group,
      .small_groups = call.small_groups != 0,
      .softmax = scoring == Scoring::kSoftmax,
      .renormalize = call.renormalize,
      .scaling = call.routed_scaling_factor,
      .general = true,
      .options =
          {
              .scoring = scoring,
              .bias_on_logits = call.bias_on_logits,
              .groups_by_two = call.groups_by_two != 0,
              .logit_cap = checked_cap("logit_cap", call.logit_cap),
              .given_rows = call.V,
              .logits = call.Logit,
              .wide_given_ids = call.Given == DType::kInt64,
              .wide_token_ids = call.Token == DType::kInt64,
          },
  };
}

Tiling tiling_for(const Problem& problem, const Platform& platform);

// The launch, for at least one token.
Launch launch_for(const Tiling& tiling, const Platform& platform);

// The whole tiling of an op that only routes.
void tile(const Problem& problem, Plan& plan);

}  // namespace tilemoe::router
