#pragma once

#include <cstdint>

namespace tilemoe {

// A vector is the consecutive columns that a lane quantises together. A group is those that share
// one scale, as in 1 × 128 and 128 × 128 scale blocks.
inline constexpr int32_t kVector = 8;
inline constexpr int32_t kGroupColumns = 128;

}  // namespace tilemoe
