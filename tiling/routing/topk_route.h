#pragma once

#include "generated/topk_route.h"
#include "tiling/routing/router.h"

namespace tilemoe::ops::topk_route {

using Tiling = router::Tiling;

// All but the first are a narrower op's router, with padding.
enum Stage : int32_t { kGeneral, kFewFp32, kFewBf16, kAnyFp32, kAnyBf16, kBiasedFp32 };

inline constexpr int32_t kFewPerLane = 4;  // The experts that a lane holds in the kFew stages.

}  // namespace tilemoe::ops::topk_route
