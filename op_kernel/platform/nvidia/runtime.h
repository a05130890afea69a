// The part of HIP's runtime API that gpu_backend.cpp uses, on CUDA.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <string>

#include "tiling/error.h"
#include "tiling/plan.h"
#include "tiling/platform.h"
#include "tiling/runtime/graphs.h"

#define hipDeviceEnablePeerAccess cudaDeviceEnablePeerAccess
#define hipDeviceGetByPCIBusId cudaDeviceGetByPCIBusId
#define hipDeviceGetP2PAttribute cudaDeviceGetP2PAttribute
#define hipDeviceGetPCIBusId cudaDeviceGetPCIBusId
#define hipDeviceP2PAttr cudaDeviceP2PAttr
#define hipDeviceProp_t cudaDeviceProp
#define hipDeviceSynchronize cudaDeviceSynchronize
#define hipDevP2PAttrAccessSupported cudaDevP2PAttrAccessSupported
#define hipDevP2PAttrNativeAtomicSupported cudaDevP2PAttrNativeAtomicSupported
#define hipError_t cudaError_t
#define hipErrorPeerAccessAlreadyEnabled cudaErrorPeerAccessAlreadyEnabled
#define hipEvent_t cudaEvent_t
#define hipEventCreateWithFlags cudaEventCreateWithFlags
#define hipEventDestroy cudaEventDestroy
#define hipEventDisableTiming cudaEventDisableTiming
#define hipEventRecord cudaEventRecord
#define hipFree cudaFree
#define hipGetDeviceCount cudaGetDeviceCount
#define hipGetDeviceProperties cudaGetDeviceProperties
#define hipGetErrorString cudaGetErrorString
#define hipGetLastError cudaGetLastError
#define hipGraph_t cudaGraph_t
#define hipGraphDestroy cudaGraphDestroy
#define hipGraphExec_t cudaGraphExec_t
#define hipGraphExecDestroy cudaGraphExecDestroy
#define hipGraphGetNodes cudaGraphGetNodes
#define hipGraphHostNodeGetParams cudaGraphHostNodeGetParams
#define hipGraphHostNodeSetParams cudaGraphHostNodeSetParams
#define hipGraphInstantiateWithFlags cudaGraphInstantiateWithFlags
#define hipGraphLaunch cudaGraphLaunch
#define hipGraphNode_t cudaGraphNode_t
#define hipGraphNodeGetType cudaGraphNodeGetType
#define hipGraphNodeType cudaGraphNodeType
#define hipGraphNodeTypeHost cudaGraphNodeTypeHost
#define hipGraphNodeTypeKernel cudaGraphNodeTypeKernel
#define hipHostFree cudaFreeHost
#define hipHostNodeParams cudaHostNodeParams
#define hipIpcCloseMemHandle cudaIpcCloseMemHandle
#define hipIpcGetMemHandle cudaIpcGetMemHandle
#define hipIpcMemHandle_t cudaIpcMemHandle_t
#define hipIpcMemLazyEnablePeerAccess cudaIpcMemLazyEnablePeerAccess
#define hipIpcOpenMemHandle cudaIpcOpenMemHandle
#define hipMalloc cudaMalloc
#define hipMemcpyAsync cudaMemcpyAsync
#define hipMemcpyDefault cudaMemcpyDefault
#define hipStream_t cudaStream_t
#define hipStreamBeginCapture cudaStreamBeginCapture
#define hipStreamCaptureModeRelaxed cudaStreamCaptureModeRelaxed
#define hipStreamCaptureStatus cudaStreamCaptureStatus
#define hipStreamCaptureStatusActive cudaStreamCaptureStatusActive
#define hipStreamCaptureStatusNone cudaStreamCaptureStatusNone
#define hipStreamCreateWithFlags cudaStreamCreateWithFlags
#define hipStreamDestroy cudaStreamDestroy
#define hipStreamEndCapture cudaStreamEndCapture
#define hipStreamGetCaptureInfo_v2 cudaStreamGetCaptureInfo
#define hipStreamIsCapturing cudaStreamIsCapturing
#define hipStreamNonBlocking cudaStreamNonBlocking
#define hipStreamSynchronize cudaStreamSynchronize
#define hipStreamWaitEvent cudaStreamWaitEvent
#define hipSuccess cudaSuccess

namespace tilemoe::vendor {

// A function of the driver's, or null. The library does not link to the driver, so that it loads on
// a machine that has none.
template <class Function>
Function* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<Function*>(driver == nullptr ? nullptr : dlsym(driver, name));
}

#define TILEMOE_DRIVER(name) static auto* const name = driver_function<decltype(::name)>(#name)

// Makes a device current for a scope. A failure shows in the call that follows.
//
// It restores the driver's context, which may be none. cudaSetDevice would make one on device 0,
// which is what a thread has that never chose.
class OnDevice {
 public:
  explicit OnDevice(int device) noexcept {
    TILEMOE_DRIVER(cuCtxGetCurrent);
    int current = 0;
    if (cuCtxGetCurrent(&previous_) != CUDA_SUCCESS) previous_ = nullptr;
    if (previous_ != nullptr) static_cast<void>(cudaGetDevice(&current));
    restores_ = current != device;
    if (restores_ || previous_ == nullptr) static_cast<void>(cudaSetDevice(device));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    TILEMOE_DRIVER(cuCtxSetCurrent);
    if (restores_) static_cast<void>(cuCtxSetCurrent(previous_));
  }

 private:
  CUcontext previous_ = nullptr;
  bool restores_;
};

// The multiprocessors of the stream's green context, if it has one.
inline std::optional<int32_t> stream_cores([[maybe_unused]] cudaStream_t stream) {
#if CUDA_VERSION >= 12040
  TILEMOE_DRIVER(cuStreamGetGreenCtx);
  TILEMOE_DRIVER(cuGreenCtxGetDevResource);
  CUgreenCtx green = nullptr;
  if (cuStreamGetGreenCtx == nullptr || cuStreamGetGreenCtx(stream, &green) != CUDA_SUCCESS ||
      green == nullptr) {
    return {};
  }
  CUdevResource cores{};
  if (cuGreenCtxGetDevResource(green, &cores, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
    return static_cast<int32_t>(cores.sm.smCount);
#endif
  return {};
}

// Kernels replace its address and sizes. Without it they are only slower.
inline TensorMap streaming_map() {
  TILEMOE_DRIVER(cuTensorMapEncodeTiled);
  if (cuTensorMapEncodeTiled == nullptr) return {};
  constexpr std::array<cuuint64_t, 2> kSizes{4096, 1024};
  constexpr std::array<cuuint32_t, 2> kBox{128, 32};
  constexpr std::array<cuuint32_t, 2> kSteps{1, 1};
  CUtensorMap map{};
  const CUresult result = cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, &map, kSizes.data(), kSizes.data(), kBox.data(),
      kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? std::bit_cast<TensorMap>(map) : TensorMap{};
}

inline Platform describe(const cudaDeviceProp& properties) {
  return {.vendor = Vendor::kCuda,
          .arch = properties.major * 10 + properties.minor,
          .cores = properties.multiProcessorCount,
          .wave = properties.warpSize,
          .max_threads = properties.maxThreadsPerBlock,
          .shared_bytes = static_cast<int32_t>(properties.sharedMemPerBlockOptin),
          .wide_memory = properties.major == 9 && properties.memoryBusWidth > 5120,
          .streaming_map = properties.major == 9 ? streaming_map() : TensorMap{}};
}

inline constexpr const char* kSupported = "sm_80 or later";

inline bool is_supported(const Platform& platform) { return platform.arch >= 80; }

inline std::string arch_name(const Platform& platform) { return concat("sm_", platform.arch); }

inline std::string build_option(const Platform& platform) {
  const std::string arch = concat(platform.arch, platform.arch == 90 ? "a" : "");
  return concat("--cuda-archs ", arch, " or TILEMOE_CUDA_ARCHS=", arch);
}

// Whether the card has no machine code in the build, and no PTX that its driver will compile.
inline bool lacks_code(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
         error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilerNotFound ||
         error == cudaErrorJitCompilationDisabled;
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
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.cluster_blocks), 1, 1};
  }
  if (count == 0) return cudaLaunchKernel(kernel, blocks, threads, arguments, shared, stream);
  const cudaLaunchConfig_t config{blocks, threads, shared, stream, attributes.data(), count};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

inline cudaError_t add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
#if CUDART_VERSION >= 13000
  return cudaGraphAddDependencies(graph, &from, &to, nullptr, 1);
#else
  return cudaGraphAddDependencies(graph, &from, &to, 1);
#endif
}

// Adds the node that reads the switch, before `kernel`. An older CUDA leaves `*reader` as it is.
cudaError_t add_switch(cudaGraph_t graph, cudaGraphNode_t kernel, const Graphs::Switch& control,
                       cudaGraphNode_t* reader);

inline cudaError_t allocate_host_visible(void** data, size_t bytes) {
  return cudaHostAlloc(data, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}

inline cudaError_t allocate_window(void** data, size_t bytes) { return cudaMalloc(data, bytes); }

}  // namespace tilemoe::vendor
