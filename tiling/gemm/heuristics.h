// Which of the GEMM's configurations is the fastest on a platform, and how to size its blocks.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tiling/gemm/configs.h"
#include "tiling/gemm/params.h"
#include "tiling/platform.h"

namespace tilemoe::gemm {

// GEMMs that run one after another on one schedule, and so under one configuration.
struct Workload {
  std::span<const GemmDesc> gemms;
  int64_t experts;
  int64_t expected_routes;
  int32_t cores;                                // Those that it may take.
  std::optional<Key> lacked_key = kHopperTall;  // One that the op's definition does not list.
  bool allows_slabs = false;  // Whether a sum follows that could run beside the last; see slabs.h.
};

// The cheapest of that chip's configurations that take the operands' formats.
const Config& best_config(const Workload& workload, Chip chip, const Platform& platform);

// Refuses a configuration that is for another chip, or for other formats.
void require_fit(const Config& config, const Workload& workload, const Platform& platform);

// The most routes in a row tile.
int32_t tile_rows(const Config& config, const Workload& workload);

struct SharedMemory {
  SharedLayout layout;
  int64_t bytes;
};

// With as many stages as fit. Each further block that shares the core takes off a quarter of them.
SharedMemory lay_out(const Config& config, const Platform& platform, int32_t resident_blocks = 1);

// For a packed B in a warp-specialised kernel. `waits` says that it starts beside the GEMM before,
// and waits for all of that.
SharedMemory lay_out_panels(const Config& config, const GemmDesc& desc, int64_t work_tiles,
                            bool waits, const Platform& platform);

// For a transposed B in a portable kernel, where it goes through registers to one of at most two
// stages.
SharedMemory lay_out_transposed(const Config& config, const Platform& platform);

// How many persistent blocks should share a core in one of a workload's GEMMs, which has at most so
// many row tiles.
int32_t resident_blocks(const Config& config, const Workload& workload, const GemmDesc& desc,
                        int64_t row_tiles, const Platform& platform);

// How many tiles of columns make a work tile, if the launch can have so many blocks.
int32_t strip_tiles(const Config& config, const GemmDesc& desc, int64_t row_tiles, int32_t blocks);

// Whether the first GEMM takes less time than the second needs to set itself up.
bool is_brief(const Workload& workload, const Platform& platform);

// Whether the GEMMs are so short that they do better to read the ids than to wait for a sort.
bool gains_from_no_sort(const Config& config, const Workload& workload, const Platform& platform);

// Whether blocks should work in clusters of two, which multicast B.
bool gains_from_clusters(const Config& config, const GemmDesc& desc, const Workload& workload);

// The cache hints with which TMA fetches B. The place of the tensor maps is left to the caller.
TmaParams tma_hints(const Config& config, const Workload& workload, const Platform& platform);

}  // namespace tilemoe::gemm
