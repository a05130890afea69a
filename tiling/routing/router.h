// What topk_softmax, grouped_topk and biased_grouped_topk share: a wave routes a token.
#pragma once

#include <cstdint>

#include "tiling/arena.h"
#include "tiling/plan.h"

namespace tilemoe::router {

// The `small` tiling keys take this many groups. Their other bounds, and that of the `few` keys,
// are the candidates that a wave of 32 holds in registers, at four a lane (selection::Hand).
inline constexpr int32_t kSmallGroups = 8;

inline constexpr int32_t kMaxThreads = 512;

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
};

struct Tiling {
  int32_t tokens;
  int32_t experts;
  int32_t topk;
  int32_t groups;
  int32_t group_size;
  int32_t kept_groups;
  bool softmax;
  bool renormalize;
  float scaling;

  // Each wave has `wave_bytes` of shared memory, and these regions lie within that.
  int32_t wave_bytes;
  Region<uint32_t> expert_keys;  // [kSmallGroups, wave], for small groups
  Region<float> group_keys;      // [groups], for others
  Region<uint16_t> kept;         // [kept_groups], for others
};

Tiling tiling_for(const Problem& problem, const Platform& platform);

// The launch, for at least one token.
Launch launch_for(const Tiling& tiling, const Platform& platform);

// The whole tiling of an op that only routes.
void tile(const Problem& problem, Plan& plan);

}  // namespace tilemoe::router
