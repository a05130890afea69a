#include "op_host/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <utility>

#include "op_host/exchange/host_call.h"
#include "op_host/hip_runtime.h"
#include "op_host/tensor.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

// Platform libraries lie beside this one. The loader's path to it may be relative, so it is
// resolved on loading, before the program can change its directory.
const std::filesystem::path kOwnPath = []() noexcept {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&backend_of), &self);
  std::error_code ignored;
  return std::filesystem::absolute(self.dli_fname, ignored);
}();

std::filesystem::path library_path(int32_t platform) {
  std::string name = platform == TILEMOE_CUDA ? "cuda" : "rocm";
  if (platform == TILEMOE_CPU) {
    const char* setting = std::getenv("TILEMOE_TWIN_WAVE");
    const std::string wave = setting == nullptr ? "32" : setting;
    if (wave != "32" && wave != "64")
      refuse("TILEMOE_TWIN_WAVE is '", wave, "', but must be 32 or 64");
    name = "cpu" + wave;
  }
  return kOwnPath.parent_path() / ("libtilemoe_" + name + ".so");
}

Backend* load(int32_t platform) {
  const std::filesystem::path path = library_path(platform);
  if (!std::filesystem::exists(path))
    fail(Status::kUnavailable, path.filename().string(), " was not built");
  if (platform == TILEMOE_ROCM) check_hip_runtime();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr && platform == TILEMOE_ROCM)
    fail(Status::kUnavailable, dlerror(), "; ", hip_runtime_advice());
  void* entry = library == nullptr ? nullptr : dlsym(library, "tilemoe_backend");
  if (entry == nullptr) fail(Status::kUnavailable, dlerror());
  Backend* backend = reinterpret_cast<decltype(&tilemoe_backend)>(entry)();
  backend->set_idle_hook(HostCall::poll_interrupt);
  return backend;
}

std::vector<Kernel> kernels_for(const DeviceInfo& info, const Backend& backend) {
  const char* setting = std::getenv("TILEMOE_EARLY_STARTS");
  const std::string early = setting == nullptr ? "1" : setting;
  if (early != "0" && early != "1")
    refuse("TILEMOE_EARLY_STARTS is '", early, "', but must be 0 or 1");
  std::vector<Kernel> kernels;
  for (Kernel kernel : backend.kernels()) {
    kernel.early = kernel.early && info.early_starts && early == "1";
    if (kernel.arch == 0 || (kernel.arch == info.platform.arch && info.platform.arch_kernels))
      kernels.push_back(kernel);
  }
  return kernels;
}

}  // namespace

Backend& backend_of(int32_t platform) {
  static std::mutex mutex;
  static std::array<Backend*, 3> loaded{};
  if (platform < 0 || platform >= std::ssize(loaded)) refuse("there is no platform ", platform);
  const std::scoped_lock lock(mutex);
  if (loaded[platform] == nullptr) loaded[platform] = load(platform);
  return *loaded[platform];
}

const Kernel* Device::find_kernel(std::string_view op, int32_t key, int32_t stage) const {
  const auto found = std::ranges::find_if(kernels, [&](const Kernel& kernel) {
    return kernel.key == key && kernel.stage == stage && kernel.op == op;
  });
  return found == kernels.end() ? nullptr : &*found;
}

const Device& open_device(tilemoeDevice id) {
  static std::mutex mutex;
  // Never destroyed: groups may outlive static destructors.
  static auto& devices = *new std::map<std::pair<int32_t, int32_t>, Device>;
  const std::scoped_lock lock(mutex);
  const std::pair key{id.platform, id.index};
  if (const auto found = devices.find(key); found != devices.end()) return found->second;

  Backend& backend = backend_of(id.platform);
  if (const int count = backend.device_count(); id.index < 0 || id.index >= count) {
    fail(Status::kUnavailable, "there is no device ", to_string(id), "; the platform has ", count);
  }
  const DeviceInfo info = backend.open(id.index);
  return devices.emplace(key, Device{id, &backend, info, kernels_for(info, backend)}).first->second;
}

}  // namespace tilemoe
