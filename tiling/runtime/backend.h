// What a platform library hands the host: its device runtime and its kernels.
// Functions throw tilemoe::Error. Memory is released when its last owner lets go.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tiling/plan.h"
#include "tiling/platform.h"

namespace tilemoe {

struct Kernel {
  std::string_view op;
  int32_t key;
  int32_t stage;
  const void* entry;   // Meaningful to its backend alone.
  int32_t arch = 0;    // If set, the only Platform::arch that it runs on.
  bool early = false;  // Whether it calls grid::await_previous(), and so may start early.
};

using Memory = std::shared_ptr<std::byte>;

// What another process on the node needs to map a window.
using WindowHandle = std::array<std::byte, 64>;

struct DeviceInfo {
  std::string name;
  std::string bus_id;  // Equal for ranks that compete for one device's cores; empty on the twin.
  Platform platform;
  bool early_starts = false;  // Whether it honours Kernel::early.
};

struct PeerLink {
  bool access = true;
  bool native_atomics = true;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::span<const Kernel> kernels() const = 0;

  // Throws, with the reason, if there is none.
  virtual int device_count() = 0;

  // Loads every kernel that the device runs. Loading one later would wait for the ranks that are
  // running, which may in turn be waiting for it.
  virtual DeviceInfo open(int device) = 0;

  // `arguments` points at the kernel's three arguments.
  virtual void launch(int device, const Kernel& kernel, const Launch& launch, void** arguments,
                      void* stream) = 0;

  // The cores that a stream's kernels may use, if a green context or a CU mask limits them.
  virtual std::optional<int32_t> stream_cores(int device, void* stream) = 0;

  // Whether the stream's launches go into a graph.
  virtual bool captures(int device, void* stream) = 0;

  // Makes the device current while `work` calls another library.
  virtual void on_device(int device, const std::function<void()>& work) = 0;

  // A platform whose launches wait on the calling thread calls `hook` there whenever they idle.
  virtual void set_idle_hook(void (*hook)()) = 0;

  virtual void* create_stream(int device) = 0;
  virtual void destroy_stream(int device, void* stream) noexcept = 0;
  virtual void synchronize(int device, void* stream) = 0;

  // If the device has streams: a second stream that starts from where `stream` is, and that
  // join() must bring back.
  virtual std::optional<void*> fork(int device, void* stream) = 0;
  virtual void join(int device, void* side, void* stream) = 0;

  virtual Memory allocate(int device, size_t bytes) = 0;
  // In any direction, in stream order; returns once the copy is complete.
  virtual void copy(int device, void* to, const void* from, size_t bytes, void* stream) = 0;

  // Host memory that kernels write at the same address.
  virtual Memory allocate_host_visible(int device, size_t bytes) = 0;

  // Device memory that other ranks may write and poll.
  virtual Memory allocate_window(int device, size_t bytes, WindowHandle& handle) = 0;
  virtual Memory map_window(int device, size_t bytes, const WindowHandle& handle) = 0;
  // Lets `device` address the windows that this process holds on `peer`.
  virtual void enable_peer_access(int device, int peer) = 0;
  virtual PeerLink link_to(int device, int peer) = 0;
  // The device at a DeviceInfo::bus_id, if this process sees it.
  virtual std::optional<int> device_at(const std::string& bus_id) = 0;
};

}  // namespace tilemoe

// The one symbol that a platform library exports.
extern "C" __attribute__((visibility("default"))) tilemoe::Backend* tilemoe_backend();
