#include "op_host/exchange/message.h"

#include <unistd.h>

#include <mutex>
#include <random>
#include <unordered_map>

#include "tiling/runtime/shared_file.h"

namespace tilemoe {
namespace {

// What this process's ranks have offered, by its address.
class Offers {
 public:
  static Offers& instance() {
    static Offers offers;
    return offers;
  }

  void add(const Memory& memory) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(offers_, [](const auto& entry) { return entry.second.expired(); });
    offers_[reinterpret_cast<uint64_t>(memory.get())] = memory;
  }

  Memory take(uint64_t pointer) {
    const std::scoped_lock lock(mutex_);
    Memory memory = offers_[pointer].lock();
    if (!memory) fail(Status::kRuntime, "a peer in this process has left");
    return memory;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::weak_ptr<std::byte>> offers_;
};

}  // namespace

uint64_t process_token() {
  static const uint64_t salt = uint64_t{std::random_device{}()} << 32;
  return salt | static_cast<uint32_t>(getpid());
}

Outcome Outcome::of(const std::function<void()>& step) {
  Outcome outcome;
  try {
    step();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    outcome.status = ours != nullptr ? ours->status() : Status::kRuntime;
    outcome.error.assign(error.what());
  }
  return outcome;
}

void Outcome::check(int32_t rank) const {
  if (status != Status::kSuccess) fail(status, "group: ", error.view(), " (on rank ", rank, ")");
}

Address Address::offer(const Memory& memory, const WindowHandle& handle, int32_t device) {
  Offers::instance().add(memory);
  return {process_token(), reinterpret_cast<uint64_t>(memory.get()), device, handle};
}

Address Address::offer(const Group& group) {
  Address address = offer(group.memory(), group.handle(), group.device().id.index);
  address.lease = group.lease_handle();
  return address;
}

bool Address::in_this_process() const { return process == process_token(); }

Lease::Mapping Address::open_for(const Group& reader) const {
  Backend& backend = *reader.device().backend;
  const int32_t own_device = reader.device().id.index;
  if (!in_this_process()) {
    return Lease::take(
        lease, [&] { return backend.map_window(own_device, reader.window_bytes(), handle); });
  }
  if (device != own_device) backend.enable_peer_access(own_device, device);
  return {Offers::instance().take(pointer), true};
}

Memory Address::open_file(size_t bytes) const {
  if (!in_this_process()) return SharedFile::open(bytes, handle);
  return Offers::instance().take(pointer);
}

}  // namespace tilemoe
