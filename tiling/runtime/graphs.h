// CUDA or HIP graphs, for work that another library enqueues. The Backend of a GPU is also this.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace tilemoe {

class Graphs {
 public:
  // Puts work in the stream that is being captured. Returns whether it could.
  using Enqueue = std::function<bool()>;
  using Executable = std::shared_ptr<void>;

  // What a host node calls.
  struct Callback {
    void (*function)(void*);
    void* data;
  };

  // Some kernel nodes of one capture.
  struct Kernels {
    uint64_t capture = 0;
    std::vector<void*> nodes;
  };

  // Lets the host switch off a kernel node, in a graph whose executable it never sees. The words
  // are in host-visible memory.
  struct Switch {
    const uint32_t* off;  // Once it is set, the node may be skipped, in all later launches too.
    uint32_t* has_run;    // The node's scratch. Nodes that share one may be switched off later.
    uint32_t stamp;       // Not 0, and unlike that of any other node with this scratch.
  };

  virtual ~Graphs() = default;

  // Captures the work as a graph of its own, or returns null if `enqueue` fails.
  virtual Executable record(int device, void* stream, const Enqueue& enqueue) = 0;
  virtual void replay(int device, const Executable& graph, void* stream) = 0;

  // Adds the work to the stream's capture, and returns its kernels. Each of its host nodes calls
  // `replace(its callback)` instead, and waits for `earlier` if those are of the same capture.
  virtual Kernels intercept(int device, void* stream, const std::function<void()>& enqueue,
                            const std::function<Callback(Callback)>& replace,
                            const Kernels& earlier) = 0;

  // Puts a kernel of the stream's capture under a switch, which is read once the kernels `earlier`
  // have ended. A platform that cannot skip a node does nothing.
  virtual void add_switch(int device, void* stream, void* kernel, const Switch& control,
                          const Kernels& earlier) = 0;
};

}  // namespace tilemoe
