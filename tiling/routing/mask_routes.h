#pragma once

#include <cstdint>

#include "generated/mask_routes.h"
#include "tiling/routing/stream.h"

namespace tilemoe::ops::mask_routes {

struct Tiling {
  int64_t routes;
  int64_t topk;
  bool wide_ids;
};

}  // namespace tilemoe::ops::mask_routes
