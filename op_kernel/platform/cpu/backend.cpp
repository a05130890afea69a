// The CPU twin as a device. A launch runs to its end on the calling thread.
#include "tiling/runtime/backend.h"

#include <cstring>
#include <new>

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/cpu/twin.h"
#include "tiling/error.h"
#include "tiling/runtime/shared_file.h"

namespace tilemoe {
namespace {

constexpr int32_t kSharedBytes = (twin::kWaveSize == 32 ? 227 : 64)
                                 << 10;  // As on Hopper and CDNA.
constexpr std::align_val_t kAlignment{256};

class TwinBackend final : public Backend {
 public:
  std::span<const Kernel> kernels() const override { return kernel_table(); }
  int device_count() override { return 1; }

  DeviceInfo open(int /*device*/) override {
    return {.name = concat("CPU twin (wave ", twin::kWaveSize, ")"),
            .platform = {.cores = twin::size().cores,
                         .wave = twin::kWaveSize,
                         .max_threads = twin::size().threads,
                         .shared_bytes = kSharedBytes},
            .early_starts = true};
  }

  void launch(int /*device*/, const Kernel& kernel, const Launch& launch, void** arguments,
              void* /*stream*/) override {
    twin::run(reinterpret_cast<twin::Entry>(const_cast<void*>(kernel.entry)), arguments, launch,
              kernel.early);
  }

  std::optional<int32_t> stream_cores(int /*device*/, void* /*stream*/) override { return {}; }
  bool captures(int /*device*/, void* /*stream*/) override { return false; }
  void on_device(int /*device*/, const std::function<void()>& work) override { work(); }
  void set_idle_hook(void (*hook)()) override { twin::set_idle_hook(hook); }

  void* create_stream(int /*device*/) override { return nullptr; }
  void destroy_stream(int /*device*/, void* /*stream*/) noexcept override {}
  void synchronize(int /*device*/, void* /*stream*/) override {}
  std::optional<void*> fork(int /*device*/, void* /*stream*/) override { return {}; }
  void join(int /*device*/, void* /*side*/, void* /*stream*/) override {}

  Memory allocate(int /*device*/, size_t bytes) override {
    return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
            [](std::byte* data) { ::operator delete(data, kAlignment); }};
  }

  void copy(int /*device*/, void* to, const void* from, size_t bytes, void* /*stream*/) override {
    std::memmove(to, from, bytes);
  }

  Memory allocate_host_visible(int device, size_t bytes) override {
    return allocate(device, bytes);
  }

  Memory allocate_window(int /*device*/, size_t bytes, WindowHandle& handle) override {
    return SharedFile::create("tilemoe-window", bytes, handle);
  }

  Memory map_window(int /*device*/, size_t bytes, const WindowHandle& handle) override {
    return SharedFile::open(bytes, handle);
  }

  void enable_peer_access(int /*device*/, int /*peer*/) override {}
  PeerLink link_to(int /*device*/, int /*peer*/) override { return {}; }
  std::optional<int> device_at(const std::string& /*bus_id*/) override { return {}; }
};

}  // namespace
}  // namespace tilemoe

tilemoe::Backend* tilemoe_backend() {
  static auto* backend = new tilemoe::TwinBackend;
  return backend;
}
