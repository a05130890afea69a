// Graphs, written once against HIP's runtime API.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "op_kernel/platform/gpu_runtime.h"
#include "tiling/runtime/graphs.h"

namespace tilemoe {

class GpuGraphs : public Graphs {
 public:
  // The relaxed mode forbids nothing to the process's other threads meanwhile.
  Executable record(int device, void* stream, const Enqueue& enqueue) override {
    const OnDevice scope(device);
    check(hipStreamBeginCapture(native(stream), hipStreamCaptureModeRelaxed), "starting a capture");
    hipGraph_t graph = nullptr;
    const auto end = [&](hipGraph_t* ended) {
      if (*ended == nullptr) static_cast<void>(hipStreamEndCapture(native(stream), ended));
      if (*ended != nullptr) static_cast<void>(hipGraphDestroy(*ended));
      static_cast<void>(hipGetLastError());
    };
    const std::unique_ptr<hipGraph_t, decltype(end)> capture(&graph, end);
    if (!enqueue()) return nullptr;
    check(hipStreamEndCapture(native(stream), &graph), "ending a capture");
    hipGraphExec_t executable = nullptr;
    check(hipGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph");
    return {executable, [device](hipGraphExec_t owned) {
              const OnDevice scope(device);
              static_cast<void>(hipGraphExecDestroy(owned));
            }};
  }

  void replay(int device, const Executable& graph, void* stream) override {
    const OnDevice scope(device);
    check(hipGraphLaunch(static_cast<hipGraphExec_t>(graph.get()), native(stream)),
          "launching a graph");
  }

  Kernels intercept(int device, void* stream, const std::function<void()>& enqueue,
                    const std::function<Callback(Callback)>& replace,
                    const Kernels& earlier) override {
    const OnDevice scope(device);
    const Capture capture = capture_of(stream);
    std::vector<hipGraphNode_t> before = nodes_of(capture.graph);
    std::ranges::sort(before);
    enqueue();

    Kernels kernels{.capture = capture.id};
    for (hipGraphNode_t node : nodes_of(capture.graph)) {
      if (std::ranges::binary_search(before, node)) continue;
      hipGraphNodeType type{};
      check(hipGraphNodeGetType(node, &type), "reading a graph's node");
      if (type == hipGraphNodeTypeKernel) kernels.nodes.push_back(node);
      if (type != hipGraphNodeTypeHost) continue;
      redirect(node, replace);
      order_after(capture, earlier, node);
    }
    return kernels;
  }

  void add_switch(int device, void* stream, void* kernel, const Switch& control,
                  const Kernels& earlier) override {
    const OnDevice scope(device);
    const Capture capture = capture_of(stream);
    hipGraphNode_t reader = nullptr;
    check(vendor::add_switch(capture.graph, static_cast<hipGraphNode_t>(kernel), control, &reader),
          "adding a switch to a kernel node");
    if (reader != nullptr) order_after(capture, earlier, reader);
  }

 private:
  struct Capture {
    unsigned long long id = 0;
    hipGraph_t graph = nullptr;
  };

  static Capture capture_of(void* stream) {
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    Capture capture;
    check(hipStreamGetCaptureInfo_v2(native(stream), &status, &capture.id, &capture.graph),
          "asking for a stream's graph");
    return capture;
  }

  static void order_after(const Capture& capture, const Kernels& earlier, hipGraphNode_t node) {
    if (earlier.capture != capture.id) return;
    for (void* kernel : earlier.nodes) {
      check(vendor::add_edge(capture.graph, static_cast<hipGraphNode_t>(kernel), node),
            "adding an edge");
    }
  }

  static std::vector<hipGraphNode_t> nodes_of(hipGraph_t graph) {
    size_t count = 0;
    check(hipGraphGetNodes(graph, nullptr, &count), "counting a graph's nodes");
    std::vector<hipGraphNode_t> nodes(count);
    if (count > 0) check(hipGraphGetNodes(graph, nodes.data(), &count), "listing a graph's nodes");
    return nodes;
  }

  static void redirect(hipGraphNode_t node, const std::function<Callback(Callback)>& replace) {
    hipHostNodeParams parameters{};
    check(hipGraphHostNodeGetParams(node, &parameters), "reading a host node");
    const Callback callback = replace({parameters.fn, parameters.userData});
    parameters.fn = callback.function;
    parameters.userData = callback.data;
    check(hipGraphHostNodeSetParams(node, &parameters), "changing a host node");
  }
};

}  // namespace tilemoe
