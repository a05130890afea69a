// One rank of a group: its window, its peers' windows, and what its kernels have reported.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "op_host/device.h"
#include "op_host/exchange/faults.h"
#include "op_host/exchange/internode/rail.h"
#include "op_host/exchange/lease.h"
#include "op_host/exchange/trace.h"
#include "tilemoe/group.h"
#include "tiling/arguments.h"
#include "tiling/exchange/exchange.h"
#include "tiling/exchange/low_latency_window.h"

namespace tilemoe {

// How the ranks of a node lie in processes.
struct Placement {
  bool one_process = true;
  int32_t processes_on_device = 1;  // Processes that share this rank's device.
  bool split = false;  // Whether nodes were split, since their ranks could not map each other.
};

class Group {
 public:
  // Allocates the window. The rank is usable once it is connected; see bootstrap.h.
  Group(const Device& device, const GroupShape& shape, Placement placement, double timeout_s);

  const WindowHandle& handle() const { return handle_; }
  const WindowHandle& lease_handle() const { return lease_handle_; }
  const Memory& memory() const { return memory_; }
  void pin_window() const { lease_->pin(); }

  // Takes the window of every rank of the node, and sets this one up for a first call numbered
  // `first_epoch`. A rank that has no window has failed.
  void connect(std::vector<Memory> windows, Epoch first_epoch);

  // Gives a group that spans nodes its rail. `owner` is kept for as long as the caller's table may
  // be called.
  void open_rail(const tilemoeTransport& table, std::shared_ptr<void> owner);
  void open_rail(std::unique_ptr<internode::Transport> transport);
  internode::Rail* rail() const { return rail_.get(); }  // Null on one node.

  const Device& device() const { return *device_; }
  const GroupShape& shape() const { return shape_; }
  Placement placement() const { return placement_; }
  const WindowLayout& layout() const { return layout_; }
  int64_t window_bytes() const { return window_bytes_; }
  std::byte* window() const { return memory_.get(); }
  double timeout_s() const { return timeout_s_; }

  std::span<std::byte> buffer(std::string_view name) const;

  // Throws what kernels have reported: a poisoning every time, bad data once.
  void check();
  tilemoeGroupStatus status() const;

  void save_trace() {
    if (trace_) trace_->save();
  }

  // Any thread may ask that the rank's waits end. That poisons the group.
  void abort();

  // Refuses all further launches, and tells the peers to stop waiting. No kernel may be running.
  void retire();
  bool retired() const { return retired_; }

  // Keeps the group that this one replaces, until this one is retired in turn. Freeing GPU memory
  // waits for the whole process, in which a peer may by then be waiting for this rank.
  void keep(std::shared_ptr<Group> predecessor) { predecessor_ = std::move(predecessor); }

  // Throws unless the plan may be launched now. Fills in the group's part of `context`.
  void admit(std::string_view op, const Plan& plan, void* stream, Context& context);
  void launched(std::string_view op, uint32_t steps);

 private:
  friend class HostCall;

  void allocate_window();
  void check_poison() const;
  FaultError error_of(Fault fault) const;
  void check_residency(std::string_view op, const Plan& plan, void* stream) const;
  GroupStatus& reports() const { return *reinterpret_cast<GroupStatus*>(status_.get()); }

  const Device* device_;
  GroupShape shape_;
  Placement placement_;
  WindowLayout layout_;
  LowLatencyWindow low_latency_;
  int64_t window_bytes_;
  double timeout_s_;
  WindowHandle handle_{};
  WindowHandle lease_handle_{};
  Memory status_;
  std::shared_ptr<void> transport_owner_;
  // It outlives the window, whose freeing waits for the swaps that are still in a stream.
  std::unique_ptr<internode::Rail> rail_;
  Memory memory_;
  Lease* lease_ = nullptr;  // Lives as long as `memory_`. Null if all ranks are in this process.
  std::unique_ptr<Trace> trace_;
  std::vector<Memory> windows_;  // Unmapped before `memory_` waits for its peers to do the same.
  std::shared_ptr<Group> predecessor_;
  bool retired_ = false;
  std::atomic_flag in_call_;
  std::atomic<bool> call_aborted_ = false;  // Unlike the poison, it is cleared for each call.

  // The exchange that has been launched in part, if any.
  std::string_view open_op_;
  uint32_t next_step_ = kAnnounce;
};

// Graphs and frameworks refer to a group by a name that is unique in the process.
// An empty name gets one made up. A retired group gives way to one of the same name.
std::string publish_group(const std::shared_ptr<Group>& group, std::string name);
void withdraw_group(const Group& group, const std::string& name);
std::shared_ptr<Group> find_group(const std::string& name);

}  // namespace tilemoe
