// NCCL's swaps in graphs, the caller's or our own, made safe to replay after an abort.
//
// NCCL captures a swap as a kernel and a host node, which posts the messages to its proxy thread
// through a pool of 2,048 slots. That thread ends at an abort or at the network's first error, and
// then frees no slot. A host node that finds none spins for ever. Two changes keep it from that:
//
// - Each host node calls through a gate, which is shut before the abort. The kernel then finds
//   nothing to do but see the abort flag, which NCCL keeps until the last graph is gone.
// - Each waits for the kernel of the swap kRunAhead before it, where NCCL would run them all at the
//   graph's start. A kernel whose messages the proxy has not taken ends only by the abort, so no
//   more swaps than that can be posted between the thread's end and the gate's shutting.
//
// NCCL's kernel looks at the abort flag only after 10,000 polls of host memory, some 12 ms. So in
// the caller's graphs it is also under a Graphs::Switch, which is turned off once the gate is shut.
// A later kernel may still run, and across NVLink its header may land in a receive that was meant
// for a skipped one. The peer then finds the wrong stamp, or takes the stamp for a bad verdict.
//
// An eager swap of sizes that recur is recorded once and then replayed. So it is gated too, a peer
// may capture it or not, and the caller is spared the thread that a non-blocking communicator
// starts for each group of calls.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "op_host/exchange/internode/transport.h"
#include "op_host/exchange/private_stream.h"
#include "tiling/runtime/graphs.h"

namespace tilemoe::internode {

// It must outlive the graphs that call it.
class Gate {
 public:
  void shut() { shut_ = true; }
  bool is_shut() const { return shut_; }

  // A callback that calls `guarded` until the gate is shut.
  Graphs::Callback before(Graphs::Callback guarded);

 private:
  struct Entry {
    const Gate* gate;
    Graphs::Callback guarded;
  };

  std::atomic<bool> shut_ = false;
  // By their data, which NCCL takes from a pool, so that they do not pile up with the graphs.
  std::map<std::pair<void*, uintptr_t>, Entry> entries_;
};

// The switches of a rail's captured kernels. Destroying them waits for the device.
class Switches {
 public:
  explicit Switches(const Device& device);

  Graphs::Switch next();
  void turn_off() { std::atomic_ref(words_->off).store(1); }

 private:
  struct Words {
    uint32_t off;
    std::array<uint32_t, 16383> has_run;  // Kernels take them in rotation.
  };

  Memory memory_;
  Words* words_;
  uint32_t count_ = 0;
};

class SwapGraphs {
 public:
  // Gives the messages to NCCL, for that stream. Returns whether it could.
  using Enqueue = std::function<bool(Messages messages, void* stream)>;

  SwapGraphs(const Device& device, Graphs& graphs, Gate& gate, Switches& switches, Enqueue enqueue);

  // Adds a swap to the stream's capture.
  bool capture(Messages messages, void* stream);

  // Launches the graph of these messages, which is recorded first if they are new.
  bool replay(Messages messages, void* stream);

  // Whether NCCL would leave these messages to its proxy thread. It sends nothing.
  bool need_the_proxy(Messages messages);

 private:
  // A layer's three swaps, so that the experts' time hides a host node's latency.
  static constexpr size_t kRunAhead = 3;
  static constexpr size_t kMostRecordings = 512;

  struct Order {
    using is_transparent = void;
    bool operator()(Messages a, Messages b) const;
  };

  struct Recording {
    Graphs::Executable graph;
    uint64_t last_used;
  };

  struct Gated {
    bool ok = false;
    bool has_host_node = false;
    Graphs::Kernels kernels;
  };

  Gated gated(Messages messages, void* stream, const Graphs::Kernels& earlier);

  int device_;
  Graphs& graphs_;
  Gate& gate_;
  Switches& switches_;
  Enqueue enqueue_;
  PrivateStream recorder_;
  std::array<Graphs::Kernels, kRunAhead> captured_;  // Of the caller's latest swaps, oldest first.
  std::map<std::vector<tilemoeMessage>, Recording, Order> recordings_;
  uint64_t replays_ = 0;
};

}  // namespace tilemoe::internode
