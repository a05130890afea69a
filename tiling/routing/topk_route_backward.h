#pragma once

#include <cstdint>

#include "generated/topk_route_backward.h"
#include "tiling/routing/router.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::topk_route_backward {

enum Stage : int32_t { kTokens, kExperts };

struct Tiling {
  int32_t tokens;
  int32_t experts;
  int32_t topk;
  router::Scoring scoring;
  bool renormalize;
  float scaling;
  float logit_cap;

  DType logits;
  DType expert_scale;
  bool wide_ids;

  Region<float> scale_terms;  // [tokens, topk]: what each route adds to grad_expert_scale
};

}  // namespace tilemoe::ops::topk_route_backward
