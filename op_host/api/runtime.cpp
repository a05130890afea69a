// The C API: errors, devices, memory and streams.
#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "op_host/api/guard.h"
#include "op_host/device.h"
#include "op_host/exchange/faults.h"
#include "op_host/tensor.h"

using namespace tilemoe;

static_assert(TILEMOE_INTERRUPTED == static_cast<int>(Status::kInterrupted));
static_assert(TILEMOE_BOOL == static_cast<int>(DType::kBool));
static_assert(TILEMOE_ROCM == static_cast<int>(Vendor::kRocm));
static_assert(TILEMOE_MAX_DIMS == kMaxDims && TILEMOE_MAX_RANKS == kMaxRanks &&
              TILEMOE_ANY_KEY == kAnyKey);

namespace {

thread_local tilemoeStatus last_status = TILEMOE_SUCCESS;
thread_local std::array<char, 2048> last_error{};
thread_local std::optional<Fault> last_fault;

struct Allocations {
  std::mutex mutex;
  std::unordered_map<void*, Memory> owned;
};

// Never destroyed: the device runtime may be gone by the time static destructors run.
Allocations& allocations() {
  static auto& instance = *new Allocations;
  return instance;
}

Backend& backend(tilemoeDevice device) { return *open_device(device).backend; }

}  // namespace

tilemoeStatus tilemoe::report(const std::exception& error) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
  const auto* ours = dynamic_cast<const Error*>(&error);
  const auto* reported = dynamic_cast<const FaultError*>(&error);
  last_fault = reported != nullptr ? std::optional(reported->fault()) : std::nullopt;
  last_status =
      ours != nullptr ? static_cast<tilemoeStatus>(ours->status()) : TILEMOE_RUNTIME_ERROR;
  return last_status;
}

tilemoeStatus tilemoeLastStatus() { return last_status; }

const char* tilemoeLastError() { return last_error.data(); }

bool tilemoeLastFault(tilemoeFault* fault) {
  if (last_fault && fault != nullptr) *fault = to_c(*last_fault);
  return last_fault.has_value();
}

const char* tilemoeVersion() { return TILEMOE_VERSION; }

tilemoeStatus tilemoeGetDeviceCount(int32_t platform, int32_t* count) {
  return guard([&] {
    *required(count, "count") = 0;
    *count = backend_of(platform).device_count();
  });
}

tilemoeStatus tilemoeGetDeviceInfo(tilemoeDevice device, tilemoeDeviceInfo* info) {
  return guard([&] {
    const DeviceInfo& found = open_device(device).info;
    const Platform& platform = found.platform;
    *required(info, "info") = {{},
                               platform.arch,
                               platform.cores,
                               platform.wave,
                               platform.max_threads,
                               platform.shared_bytes};
    found.name.copy(info->name, sizeof(info->name) - 1);
  });
}

tilemoeStatus tilemoeGetPeerInfo(tilemoeDevice device, int32_t peer, tilemoePeerInfo* info) {
  return guard([&] {
    Backend& platform = backend_of(device.platform);
    const int count = platform.device_count();
    if (std::min(device.index, peer) < 0 || std::max(device.index, peer) >= count ||
        device.index == peer) {
      refuse("devices ", device.index, " and ", peer, " are not two of the platform's ", count);
    }
    const PeerLink link = platform.link_to(device.index, peer);
    *required(info, "info") = {link.access, link.native_atomics};
  });
}

tilemoeStatus tilemoeMalloc(tilemoeDevice device, size_t bytes, void** data) {
  return guard([&] {
    *required(data, "data") = nullptr;
    if (bytes == 0) return;
    if (bytes > PTRDIFF_MAX) refuse("bytes is ", bytes, ", more than any memory holds");
    const Memory memory = backend(device).allocate(device.index, bytes);
    const std::scoped_lock lock(allocations().mutex);
    allocations().owned.emplace(memory.get(), memory);
    *data = memory.get();
  });
}

tilemoeStatus tilemoeFree(void* data) {
  return guard([&] {
    Memory memory;  // Freed after the lock is let go: that may wait for the device.
    const std::scoped_lock lock(allocations().mutex);
    if (auto entry = allocations().owned.extract(data)) memory = entry.mapped();
    if (data != nullptr && !memory) refuse(data, " did not come from tilemoeMalloc");
  });
}

tilemoeStatus tilemoeMemcpy(tilemoeDevice device, void* to, const void* from, size_t bytes,
                            tilemoeStream stream) {
  return guard([&] {
    if (bytes > PTRDIFF_MAX) refuse("bytes is ", bytes, ", more than any memory holds");
    if (bytes > 0)
      backend(device).copy(device.index, required(to, "to"), required(from, "from"), bytes, stream);
  });
}

tilemoeStatus tilemoeStreamCreate(tilemoeDevice device, tilemoeStream* stream) {
  return guard([&] {
    required(stream, "stream");
    *stream = backend(device).create_stream(device.index);
  });
}

tilemoeStatus tilemoeStreamSynchronize(tilemoeDevice device, tilemoeStream stream) {
  return guard([&] { backend(device).synchronize(device.index, stream); });
}

tilemoeStatus tilemoeStreamDestroy(tilemoeDevice device, tilemoeStream stream) {
  return guard([&] { backend(device).destroy_stream(device.index, stream); });
}

tilemoeTensor tilemoeMakeTensor(void* data, tilemoeDevice device, int32_t dtype, int32_t ndim,
                                const int64_t* shape) {
  tilemoeTensor tensor{data, device, dtype, ndim, {}, {}};
  // An impossible ndim is kept, for the op to refuse by name.
  if (ndim > 0 && ndim <= TILEMOE_MAX_DIMS && shape != nullptr) {
    std::copy_n(shape, ndim, tensor.shape);
    set_contiguous_strides(tensor);
  }
  return tensor;
}
