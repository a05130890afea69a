// Graphs::Switch on CUDA, whose kernels can disable a node of their own graph from version 12.4.
#include <array>

#include "op_kernel/platform/nvidia/runtime.h"

namespace tilemoe::vendor {

#if CUDART_VERSION >= 12040

namespace {

// CUDA asks for cudaGraphUpload before a graph updates its own nodes, which PyTorch never calls.
// This relies on the first launch to upload the graph, and so disables nothing in that launch. That
// a launch suffices is not documented; it holds in CUDA 13.0.
__global__ void read_switch(Graphs::Switch control, cudaGraphDeviceNode_t node) {
  const volatile uint32_t& off = *control.off;
  volatile uint32_t& has_run = *control.has_run;
  if (off == 0 || has_run != control.stamp) {
    has_run = control.stamp;
  } else {
    cudaGraphKernelNodeSetEnabled(node, false);
  }
}

}  // namespace

cudaError_t add_switch(cudaGraph_t graph, cudaGraphNode_t kernel, const Graphs::Switch& control,
                       cudaGraphNode_t* reader) {
  int driver = 0;
  cudaError_t error = cudaDriverGetVersion(&driver);
  if (error != cudaSuccess || driver < 12040) return error;

  constexpr cudaLaunchAttributeID kUpdatable = cudaLaunchAttributeDeviceUpdatableKernelNode;
  cudaLaunchAttributeValue value{};
  value.deviceUpdatableKernelNode.deviceUpdatable = 1;
  error = cudaGraphKernelNodeSetAttribute(kernel, kUpdatable, &value);
  if (error == cudaSuccess) error = cudaGraphKernelNodeGetAttribute(kernel, kUpdatable, &value);

  Graphs::Switch copy = control;
  std::array<void*, 2> arguments{&copy, &value.deviceUpdatableKernelNode.devNode};
  const cudaKernelNodeParams launch{.func = reinterpret_cast<void*>(read_switch),
                                    .gridDim = 1,
                                    .blockDim = 1,
                                    .kernelParams = arguments.data()};
  if (error == cudaSuccess) error = cudaGraphAddKernelNode(reader, graph, nullptr, 0, &launch);
  return error == cudaSuccess ? add_edge(graph, *reader, kernel) : error;
}

#else

cudaError_t add_switch(cudaGraph_t, cudaGraphNode_t, const Graphs::Switch&, cudaGraphNode_t*) {
  return cudaSuccess;
}

#endif

}  // namespace tilemoe::vendor
