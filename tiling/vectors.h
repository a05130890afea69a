#pragma once

#include <cstdint>

namespace tilemoe {

// The consecutive columns that a lane quantises together, and those that share a block scale.
inline constexpr int32_t kVector = 8;
inline constexpr int32_t kGroupColumns = 128;

}  // namespace tilemoe
