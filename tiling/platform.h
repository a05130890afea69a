// All that tiling knows of a device.
#pragma once

#include <array>
#include <cstdint>

namespace tilemoe {

// Mirrors tilemoePlatform.
enum class Vendor : int32_t { kCpu, kCuda, kRocm };

// What describes a tensor to Hopper's copy engine. Its bits are opaque.
using TensorMap = std::array<uint32_t, 32>;

struct Platform {
  Vendor vendor = Vendor::kCpu;
  int32_t arch = 0;  // 90 for sm_90, 0x942 for gfx942, 0 for the twin.
  int32_t cores = 1;
  int32_t wave = 32;
  int32_t max_threads = 1024;        // In a block.
  int32_t shared_bytes = 48 * 1024;  // For a block.
  bool arch_kernels = false;         // Whether the build has kernels for this arch alone.

  // One that has L2 fetch 256 bytes at a time, which only the driver can set. Zeros do not.
  TensorMap streaming_map{};
};

}  // namespace tilemoe
