// A GPU as a device, written once against HIP's runtime API. Each vendor's runtime.h supplies that
// API and the few things that differ.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/gpu_graphs.h"
#include "op_kernel/platform/gpu_runtime.h"
#include "tiling/error.h"
#include "tiling/runtime/backend.h"

namespace tilemoe {
namespace {

Memory own(int device, void* data, hipError_t (*release)(void*)) {
  return {static_cast<std::byte*>(data), [device, release](std::byte* owned) {
            const OnDevice scope(device);
            static_cast<void>(release(owned));
          }};
}

// Orders what `later` is given from now on after all that `earlier` has been given.
void order(hipStream_t earlier, hipStream_t later) {
  hipEvent_t event = nullptr;
  check(hipEventCreateWithFlags(&event, hipEventDisableTiming), "creating an event");
  hipError_t error = hipEventRecord(event, earlier);
  if (error == hipSuccess) error = hipStreamWaitEvent(later, event, 0);
  static_cast<void>(hipEventDestroy(event));
  check(error, "ordering two streams");
}

[[noreturn]] void refuse_card(const char* name, const Platform& platform) {
  fail(Status::kUnavailable, name, " is ", vendor::arch_name(platform),
       ", but this build's kernels are for " TILEMOE_ARCHS "; rebuild with ",
       vendor::build_option(platform));
}

// Returns whether they include kernels for this arch alone. Those have no PTX, so a driver that is
// told to compile everything from PTX runs the portable ones.
bool load_kernels(const char* name, const Platform& platform) {
  bool has_own = false;
  bool lacks_own = false;
  for (const Kernel& kernel : kernel_table()) {
    if (kernel.arch != 0 && kernel.arch != platform.arch) continue;
    has_own = has_own || kernel.arch != 0;
    const hipError_t error = vendor::load_kernel(kernel.entry, platform);
    if (vendor::lacks_code(error)) {
      static_cast<void>(hipGetLastError());
      if (kernel.arch == 0) refuse_card(name, platform);
      lacks_own = true;
    } else {
      check(error, concat("loading ", kernel.op, " on ", name).c_str(), Status::kUnavailable);
    }
  }
  return has_own && !lacks_own;
}

class GpuBackend final : public Backend, public GpuGraphs {
 public:
  std::span<const Kernel> kernels() const override { return kernel_table(); }

  int device_count() override {
    int count = 0;
    check(hipGetDeviceCount(&count), "looking for devices", Status::kUnavailable);
    if (count == 0) fail(Status::kUnavailable, "there is no device");
    return count;
  }

  DeviceInfo open(int device) override {
    const OnDevice scope(device);
    hipDeviceProp_t properties{};
    check(hipGetDeviceProperties(&properties, device), "reading the device's properties");
    std::array<char, 32> bus_id{};
    check(hipDeviceGetPCIBusId(bus_id.data(), bus_id.size(), device),
          "reading the device's bus id");
    Platform platform = vendor::describe(properties);
    if (!vendor::is_supported(platform)) {
      fail(Status::kUnavailable, properties.name, " is ", vendor::arch_name(platform),
           ", but tilemoe's kernels need ", vendor::kSupported);
    }
    platform.arch_kernels = load_kernels(properties.name, platform);
    const Kernel& portable = *std::ranges::find(kernel_table(), 0, &Kernel::arch);
    return {properties.name, bus_id.data(), platform, vendor::can_start_early(portable.entry)};
  }

  void launch(int device, const Kernel& kernel, const Launch& launch, void** arguments,
              void* stream) override {
    const OnDevice scope(device);
    check(vendor::launch(kernel.entry, launch, kernel.early, arguments, native(stream)),
          "the launch");
  }

  std::optional<int32_t> stream_cores(int device, void* stream) override {
    const OnDevice scope(device);
    return vendor::stream_cores(native(stream));
  }

  bool captures(int device, void* stream) override {
    const OnDevice scope(device);
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    check(hipStreamIsCapturing(native(stream), &status), "asking whether a stream is captured");
    return status != hipStreamCaptureStatusNone;
  }

  void on_device(int device, const std::function<void()>& work) override {
    const OnDevice scope(device);
    work();
  }

  void set_idle_hook(void (* /*hook*/)()) override {}

  void* create_stream(int device) override {
    const OnDevice scope(device);
    hipStream_t stream = nullptr;
    check(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), "creating a stream");
    return stream;
  }

  void destroy_stream(int device, void* stream) noexcept override {
    const OnDevice scope(device);
    static_cast<void>(hipStreamDestroy(native(stream)));
  }

  void synchronize(int device, void* stream) override {
    const OnDevice scope(device);
    check(hipStreamSynchronize(native(stream)), "waiting for a stream");
  }

  // A stream stays part of a capture until that ends, and so cannot be destroyed after the join.
  // Each stream that is ever forked keeps one side stream, for the life of the process.
  std::optional<void*> fork(int device, void* stream) override {
    const OnDevice scope(device);
    const std::scoped_lock lock(mutex_);
    void*& side = side_streams_[{device, stream}];
    if (side == nullptr) side = create_stream(device);
    order(native(stream), native(side));
    return side;
  }

  void join(int device, void* side, void* stream) override {
    const OnDevice scope(device);
    order(native(side), native(stream));
  }

  Memory allocate(int device, size_t bytes) override {
    const OnDevice scope(device);
    void* data = nullptr;
    check(hipMalloc(&data, bytes), concat("allocating ", bytes, " bytes").c_str());
    return own(device, data, hipFree);
  }

  void copy(int device, void* to, const void* from, size_t bytes, void* stream) override {
    const OnDevice scope(device);
    // A copy of pageable memory that waits behind a kernel can hold up other threads' launches.
    synchronize(device, stream);
    check(hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, native(stream)), "a copy");
    synchronize(device, stream);
  }

  Memory allocate_host_visible(int device, size_t bytes) override {
    const OnDevice scope(device);
    void* data = nullptr;
    check(vendor::allocate_host_visible(&data, bytes), "allocating pinned memory");
    return own(device, data, hipHostFree);
  }

  Memory allocate_window(int device, size_t bytes, WindowHandle& handle) override {
    const OnDevice scope(device);
    void* data = nullptr;
    check(vendor::allocate_window(&data, bytes),
          concat("allocating a window of ", bytes, " bytes").c_str());
    Memory window = own(device, data, hipFree);
    hipIpcMemHandle_t exported{};
    static_assert(sizeof(exported) == sizeof(handle));
    check(hipIpcGetMemHandle(&exported, data), "exporting the window");
    std::memcpy(handle.data(), &exported, sizeof(exported));
    return window;
  }

  Memory map_window(int device, size_t /*bytes*/, const WindowHandle& handle) override {
    const OnDevice scope(device);
    hipIpcMemHandle_t exported{};
    std::memcpy(&exported, handle.data(), sizeof(exported));
    void* data = nullptr;
    check(hipIpcOpenMemHandle(&data, exported, hipIpcMemLazyEnablePeerAccess),
          "opening its IPC handle");
    // Unlike freeing, unmapping is not documented to wait for the kernels that use the memory.
    return own(device, data, [](void* mapped) {
      static_cast<void>(hipDeviceSynchronize());
      return hipIpcCloseMemHandle(mapped);
    });
  }

  void enable_peer_access(int device, int peer) override {
    const OnDevice scope(device);
    const hipError_t error = hipDeviceEnablePeerAccess(peer, 0);
    if (error == hipErrorPeerAccessAlreadyEnabled) {
      static_cast<void>(hipGetLastError());
    } else {
      check(error, concat("enabling access from device ", device, " to device ", peer).c_str());
    }
  }

  PeerLink link_to(int device, int peer) override {
    const auto has = [&](hipDeviceP2PAttr attribute) {
      int value = 0;
      check(hipDeviceGetP2PAttribute(&value, attribute, device, peer), "asking about a peer");
      return value != 0;
    };
    return {has(hipDevP2PAttrAccessSupported), has(hipDevP2PAttrNativeAtomicSupported)};
  }

  std::optional<int> device_at(const std::string& bus_id) override {
    int device = 0;
    if (hipDeviceGetByPCIBusId(&device, bus_id.c_str()) == hipSuccess) return device;
    static_cast<void>(hipGetLastError());
    return {};
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int, void*>, void*> side_streams_;
};

}  // namespace
}  // namespace tilemoe

tilemoe::Backend* tilemoe_backend() {
  static auto* backend = new tilemoe::GpuBackend;
  return backend;
}
