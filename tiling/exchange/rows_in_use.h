// The launch of a conversion, whose rows in use may be counted on the device.
#pragma once

#include <algorithm>

#include "tiling/routing/stream.h"

namespace tilemoe {

// With a `total`, most of the N rows may be out of use, and a block that finds no work still takes
// time to launch. So the grid is only as large as balancing needs, and its waves loop.
template <class Call>
Launch launch_for_rows(int32_t stage, const Call& call, const Pieces& pieces,
                       const Platform& platform) {
  constexpr int32_t kBlocksPerCore = 16;
  Launch launch = streaming::launch(stage, call.N * pieces.per_row, platform);
  if (call.has_total) launch.blocks = std::min(launch.blocks, kBlocksPerCore * platform.cores);
  return launch;
}

}  // namespace tilemoe
