// Devices, and the platform libraries that serve them. Both are opened on first use.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tilemoe/core.h"
#include "tiling/runtime/backend.h"

namespace tilemoe {

// Throws kUnavailable, with the reason, if the library is missing or cannot load.
Backend& backend_of(int32_t platform);

struct Device {
  tilemoeDevice id;
  Backend* backend;
  DeviceInfo info;
  std::vector<Kernel> kernels;  // Those of the backend's that run on it.

  // Null if this platform has none.
  const Kernel* find_kernel(std::string_view op, int32_t key, int32_t stage) const;
};

const Device& open_device(tilemoeDevice id);

}  // namespace tilemoe
