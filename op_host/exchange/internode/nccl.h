// A rail as a communicator of NCCL's or RCCL's, which have one API.
//
// NCCL's guide, under "Fault Tolerance", lets a communicator be aborted only if it is non-blocking
// and no other call on it is under way. So each call is made under one lock, and each wait for
// ncclInProgress to pass gives the lock up as soon as an abort is asked for. ncclCommAbort frees
// the kernels at once, but returns only when the graphs that hold the communicator have been
// destroyed. It therefore has a thread of its own, which nobody waits for.
//
// swap_graphs.h explains why those graphs can still be replayed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>

#include "op_host/device.h"
#include "op_host/exchange/internode/swap_graphs.h"
#include "op_host/exchange/internode/transport.h"
#include "tiling/exchange/window.h"

namespace tilemoe::internode {

// The part of nccl.h that is used, as it has been since NCCL 2.14. The library is not linked.
struct NcclApi {
  struct UniqueId {
    std::array<char, 128> bytes;
  };

  // The fields that a later version appended get their defaults, by `size` and `version`.
  struct Config {
    size_t size = sizeof(Config);
    uint32_t magic = 0xcafebeef;
    uint32_t version = kLeastVersion;
    int blocking = 0;
    int cga_cluster_size = INT32_MIN;  // Undefined. It stands where there would be padding.
  };

  static constexpr int kLeastVersion = 21400;
  static constexpr int kSuccess = 0;
  static constexpr int kInProgress = 7;
  static constexpr int kInt8 = 0;

  const char* (*get_error_string)(int result);
  int (*get_unique_id)(UniqueId* id);
  int (*comm_init_rank_config)(void** comm, int ranks, UniqueId id, int rank, Config* config);
  int (*comm_get_async_error)(void* comm, int* result);
  int (*comm_finalize)(void* comm);
  int (*comm_destroy)(void* comm);
  int (*comm_abort)(void* comm);
  int (*group_start)();
  int (*group_end)();
  int (*send)(const void* data, size_t count, int dtype, int peer, void* comm, void* stream);
  int (*recv)(void* data, size_t count, int dtype, int peer, void* comm, void* stream);

  // Takes the copy that the process has already, such as PyTorch's. Throws if there is none to
  // load.
  static NcclApi load(int32_t platform);

  UniqueId new_id() const;
};

class NcclTransport final : public Transport {
 public:
  // Starts to join the rail that `id` names. The first swap waits for that, and connects the pairs.
  NcclTransport(const NcclApi& api, const NcclApi::UniqueId& id, const Device& device,
                Graphs& graphs, const GroupShape& shape);
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override;

  bool swap(Messages messages, Sizes sizes, void* stream) override;
  bool blocks() const override { return false; }
  bool may_deliver_stale(Messages messages) override;
  bool failed() override;
  void abort() override;

 private:
  struct Communicator;

  bool enqueue(Messages messages, void* stream);

  std::shared_ptr<Communicator> shared_;  // The thread that ends it may outlive this.
  int32_t node_size_;
  Switches switches_;                 // Freed only once the communicator has been told to end.
  std::optional<SwapGraphs> graphs_;  // Dropped first, since the communicator waits for its graphs.
  std::future<void> ended_;
};

}  // namespace tilemoe::internode
