#pragma once

#include "generated/topk_route.h"
#include "tiling/routing/router.h"

namespace tilemoe::ops::topk_route {

using Tiling = router::Tiling;

}  // namespace tilemoe::ops::topk_route
