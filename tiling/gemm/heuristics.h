// What each key of the expert family needs of a platform, and which is the fastest there.
#pragma once

#include <cstdint>
#include <utility>

#include "tiling/experts/launches.h"

namespace tilemoe::experts {

// A multiplying block's shared memory, with as many stages as fit, and its size. Up to three of
// Hopper's narrow blocks can share a core, and each further one takes a quarter off the ring.
std::pair<SharedLayout, int64_t> lay_out(int32_t key, const Platform& platform,
                                         int32_t sharing = 1);

// How many should, if a product has this many items and the second's take this many steps.
int32_t narrow_blocks_a_core(int64_t items, int32_t k_blocks, const Platform& platform);

// Refuses one of Hopper's keys on any other platform.
void require_hopper(const Platform& platform, int32_t key);

int32_t best_key(const Problem& problem, int64_t routes, const Platform& platform);

}  // namespace tilemoe::experts
