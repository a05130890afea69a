// The part of HIP's runtime API that gpu_backend.cpp uses, on CUDA.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>

#include "tiling/plan.h"
#include "tiling/platform.h"

#define hipDeviceEnablePeerAccess cudaDeviceEnablePeerAccess
#define hipDeviceGetPCIBusId cudaDeviceGetPCIBusId
#define hipDeviceSynchronize cudaDeviceSynchronize
#define hipError_t cudaError_t
#define hipErrorPeerAccessAlreadyEnabled cudaErrorPeerAccessAlreadyEnabled
#define hipFree cudaFree
#define hipGetDevice cudaGetDevice
#define hipGetDeviceCount cudaGetDeviceCount
#define hipGetDeviceProperties cudaGetDeviceProperties
#define hipGetErrorString cudaGetErrorString
#define hipGetLastError cudaGetLastError
#define hipIpcCloseMemHandle cudaIpcCloseMemHandle
#define hipIpcGetMemHandle cudaIpcGetMemHandle
#define hipIpcMemHandle_t cudaIpcMemHandle_t
#define hipIpcMemLazyEnablePeerAccess cudaIpcMemLazyEnablePeerAccess
#define hipIpcOpenMemHandle cudaIpcOpenMemHandle
#define hipMalloc cudaMalloc
#define hipMemcpyAsync cudaMemcpyAsync
#define hipMemcpyDefault cudaMemcpyDefault
#define hipSetDevice cudaSetDevice
#define hipStream_t cudaStream_t
#define hipStreamCreateWithFlags cudaStreamCreateWithFlags
#define hipStreamDestroy cudaStreamDestroy
#define hipStreamNonBlocking cudaStreamNonBlocking
#define hipStreamSynchronize cudaStreamSynchronize
#define hipSuccess cudaSuccess
#define hipDeviceProp_t cudaDeviceProp
#define hipHostFree cudaFreeHost

namespace tilemoe::vendor {

// Kernels replace its address and sizes. Without it they are only slower.
inline TensorMap streaming_map() {
#if CUDART_VERSION >= 12080
  int device = 0;
  void* encode = nullptr;
  // Setting the device gives the thread the context that the driver asks for.
  if (cudaGetDevice(&device) != cudaSuccess || cudaSetDevice(device) != cudaSuccess ||
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000,
                                       cudaEnableDefault) != cudaSuccess ||
      encode == nullptr) {
    static_cast<void>(cudaGetLastError());
    return {};
  }
  constexpr std::array<cuuint64_t, 2> kSizes{4096, 1024};
  constexpr std::array<cuuint32_t, 2> kBox{128, 32};
  constexpr std::array<cuuint32_t, 2> kSteps{1, 1};
  CUtensorMap map{};
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, &map, kSizes.data(), kSizes.data(), kBox.data(),
      kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return std::bit_cast<TensorMap>(map);
#endif
  return {};
}

inline Platform describe(const cudaDeviceProp& properties) {
  return {.vendor = Vendor::kCuda,
          .arch = properties.major * 10 + properties.minor,
          .cores = properties.multiProcessorCount,
          .wave = properties.warpSize,
          .max_threads = properties.maxThreadsPerBlock,
          .shared_bytes = static_cast<int32_t>(properties.sharedMemPerBlockOptin),
          .streaming_map = properties.major == 9 ? streaming_map() : TensorMap{}};
}

// Loads the kernel now, not at its first launch, and lets it use all of a block's shared memory.
inline cudaError_t load_kernel(const void* kernel, const Platform& platform) {
  cudaFuncAttributes attributes{};
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel); error != cudaSuccess)
    return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              platform.shared_bytes - static_cast<int>(attributes.sharedSizeBytes));
}

// Code for an older chip has no wait in it, even if it runs on a newer one. Graphs can capture an
// early start from CUDA 12.3.
inline bool can_start_early(const void* kernel) {
  constexpr int kSince = 12030;
  cudaFuncAttributes attributes{};
  int driver = 0;
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.ptxVersion >= 90 &&
         cudaDriverGetVersion(&driver) == cudaSuccess && std::min(driver, CUDART_VERSION) >= kSince;
}

inline cudaError_t launch(const void* kernel, const Launch& launch, bool early, void** arguments,
                          cudaStream_t stream) {
  const dim3 blocks(launch.blocks);
  const dim3 threads(launch.threads);
  const auto shared = static_cast<size_t>(launch.shared_bytes);
  if (!early) return cudaLaunchKernel(kernel, blocks, threads, arguments, shared, stream);
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, shared, stream, &attribute, 1};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

inline cudaError_t allocate_host_visible(void** data, size_t bytes) {
  return cudaHostAlloc(data, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}

inline cudaError_t allocate_window(void** data, size_t bytes) { return cudaMalloc(data, bytes); }

}  // namespace tilemoe::vendor
