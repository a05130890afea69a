// What gpu_backend.cpp needs beyond HIP's runtime API, on ROCm 5 to 7.
#pragma once

#include <hip/hip_runtime_api.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "tiling/error.h"
#include "tiling/plan.h"
#include "tiling/platform.h"
#include "tiling/runtime/graphs.h"

namespace tilemoe::vendor {

// Makes a device current for a scope. A failure shows in the call that follows.
class OnDevice {
 public:
  explicit OnDevice(int device) noexcept : device_(device), previous_(device) {
    static_cast<void>(hipGetDevice(&previous_));
    if (previous_ != device_) static_cast<void>(hipSetDevice(device_));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != device_) static_cast<void>(hipSetDevice(previous_));
  }

 private:
  int device_;
  int previous_;
};

// The compute units in the stream's mask.
inline std::optional<int32_t> stream_cores(hipStream_t stream) {
  std::array<uint32_t, 32> mask{};
  if (hipExtStreamGetCUMask(stream, mask.size(), mask.data()) != hipSuccess) {
    static_cast<void>(hipGetLastError());
    return {};
  }
  int32_t units = 0;
  for (const uint32_t word : mask) units += std::popcount(word);
  return units > 0 ? std::optional(units) : std::nullopt;
}

inline Platform describe(const hipDeviceProp_t& properties) {
  constexpr int32_t kVoteBytes = 16;  // block::all keeps these for itself.
  const char* digits = properties.gcnArchName + std::string_view("gfx").size();
  return {.vendor = Vendor::kRocm,
          .arch = static_cast<int32_t>(std::strtol(digits, nullptr, 16)),
          .cores = properties.multiProcessorCount,
          .wave = properties.warpSize,
          .max_threads = properties.maxThreadsPerBlock,
          .shared_bytes = static_cast<int32_t>(properties.sharedMemPerBlock) - kVoteBytes};
}

inline constexpr const char* kSupported = "CDNA 2 (gfx90a) or later";

// From gfx1010 on, a chip is RDNA or has waves of 32.
inline bool is_supported(const Platform& platform) {
  return platform.arch == 0x90a || (platform.arch >= 0x940 && platform.arch < 0x1000);
}

inline std::string arch_name(const Platform& platform) {
  return concat("gfx", std::hex, platform.arch);
}

inline std::string build_option(const Platform& platform) {
  const std::string arch = arch_name(platform);
  return concat("--rocm-archs ", arch, " or TILEMOE_ROCM_ARCHS=", arch);
}

// Each version of the runtime has its own way to say that no code object fits the card.
inline bool lacks_code(hipError_t error) {
  return error == hipErrorNoBinaryForGpu || error == hipErrorInvalidKernelFile ||
         error == hipErrorInvalidImage || error == hipErrorInvalidDeviceFunction;
}

// Loads the kernel now, not at its first launch.
inline hipError_t load_kernel(const void* kernel, const Platform& /*platform*/) {
  hipFuncAttributes attributes{};
  return hipFuncGetAttributes(&attributes, kernel);
}

inline bool can_start_early(const void* /*kernel*/) { return false; }

inline hipError_t launch(const void* kernel, const Launch& launch, bool /*early*/, void** arguments,
                         hipStream_t stream) {
  return hipLaunchKernel(kernel, dim3(launch.blocks), dim3(launch.threads), arguments,
                         launch.shared_bytes, stream);
}

inline hipError_t add_edge(hipGraph_t graph, hipGraphNode_t from, hipGraphNode_t to) {
  return hipGraphAddDependencies(graph, &from, &to, 1);
}

// HIP's kernels cannot disable a node.
inline hipError_t add_switch(hipGraph_t /*graph*/, hipGraphNode_t /*kernel*/,
                             const Graphs::Switch& /*control*/, hipGraphNode_t* /*reader*/) {
  return hipSuccess;
}

inline hipError_t allocate_host_visible(void** data, size_t bytes) {
  return hipHostMalloc(data, bytes,
                       hipHostMallocMapped | hipHostMallocPortable | hipHostMallocCoherent);
}

// Ordinary device memory is coherent with peers only between kernels.
inline hipError_t allocate_window(void** data, size_t bytes) {
#ifdef hipDeviceMallocUncached
  return hipExtMallocWithFlags(data, bytes, hipDeviceMallocUncached);
#else
  return hipExtMallocWithFlags(data, bytes, hipDeviceMallocFinegrained);
#endif
}

}  // namespace tilemoe::vendor
