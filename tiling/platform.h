// All that tiling knows of a device.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace tilemoe {

// Mirrors tilemoePlatform.
enum class Vendor : int32_t { kCpu, kCuda, kRocm };

// A TMA descriptor, CUDA's CUtensorMap. Its bits are opaque.
using TensorMap = std::array<uint32_t, 32>;

// What differs between chips in a way that both tiling and portable kernels must follow. Kernels
// have their own chip's as kAbilities, from platform/matrix.h.
struct Abilities {
  bool async_copies;            // From global to shared memory with no registers, as by cp.async.
  bool spare_scalar_registers;  // Enough for a GEMM to read its experts from the top-k ids.
  bool unaligned_loads;         // Whether a word can be loaded from any address in global memory.
  bool xcds;  // Whether the family has chips of several XCDs; see Platform::xcds().

  // The twin stands in for NVIDIA at a wave of 32, and for AMD at 64.
  static constexpr Abilities of(Vendor vendor, int32_t wave) {
    const bool nvidia = vendor == Vendor::kCpu ? wave == 32 : vendor == Vendor::kCuda;
    return {.async_copies = nvidia,
            .spare_scalar_registers = nvidia,
            .unaligned_loads = vendor == Vendor::kRocm,
            .xcds = !nvidia};
  }
};

struct Platform {
  Vendor vendor = Vendor::kCpu;
  int32_t arch = 0;  // 90 for sm_90, 0x942 for gfx942, 0 for the twin.
  int32_t cores = 1;
  int32_t wave = 32;
  int32_t max_threads = 1024;        // In a block.
  int32_t shared_bytes = 48 * 1024;  // For a block.
  bool arch_kernels = false;         // Whether the build has kernels for this arch alone.

  // Whether it is a Hopper card with a sixth stack of memory, as the H200 is. Only a device tells.
  bool wide_memory = false;

  // A tensor map with 256-byte L2 promotion, which only the driver can set. Zeros have none.
  TensorMap streaming_map{};

  constexpr Abilities abilities() const { return Abilities::of(vendor, wave); }

  // Whether it has TMA and wgmma. The twin at a wave of 32 has a model of them.
  constexpr bool runs_sm90() const {
    return vendor == Vendor::kCpu ? wave == 32 : vendor == Vendor::kCuda && arch == 90;
  }

  // The grid of a kernel whose blocks loop over `items`. A GPU gets up to `per_core` blocks for
  // each core, and balances them. The twin gains nothing from more than one.
  constexpr int32_t blocks_for(int64_t items, int64_t per_core) const {
    const int64_t most = cores * (vendor == Vendor::kCpu ? 1 : per_core);
    return static_cast<int32_t>(std::clamp<int64_t>(items, 1, most));
  }

  // The chiplets of an AMD GPU, each with an L2 of its own. Block b runs on XCD b % xcds(). One has
  // 32 cores on gfx950, and 38 on gfx942, or 20 on the MI308X. The twin that stands in for
  // AMD has 2 in each.
  constexpr int32_t xcds() const {
    int32_t each = cores;
    if (vendor == Vendor::kCpu && wave == 64) each = 2;
    if (vendor == Vendor::kRocm && arch >= 0x940) each = cores % 38 == 0 ? 38 : 20;
    if (vendor == Vendor::kRocm && arch >= 0x950) each = 32;
    return cores % each == 0 ? cores / each : 1;
  }
};

}  // namespace tilemoe
