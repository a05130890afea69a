#include "op_host/exchange/lease.h"

#include <sys/file.h>

#include <chrono>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "tiling/error.h"
#include "tiling/runtime/shared_file.h"

namespace tilemoe {

struct Lease::Held {
  std::shared_ptr<SharedFile> file;  // Null if the window is pinned.
  Memory window;

  bool is_unmapped() const { return file && flock(file->descriptor(), LOCK_EX | LOCK_NB) == 0; }
};

Lease::Lease(Memory window, double wait_s, WindowHandle& handle)
    : held_(std::make_unique<Held>(
          Held{SharedFile::make("tilemoe-lease", 0, handle), std::move(window)})),
      wait_s_(wait_s) {}

Lease::~Lease() {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(wait_s_);
  if (pinned_) held_->file.reset();
  while (!pinned_ && !held_->is_unmapped() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  park_and_sweep(std::move(held_));
}

void Lease::free_parked() { park_and_sweep(nullptr); }

void Lease::park_and_sweep(std::unique_ptr<Held> newcomer) {
  // Never destroyed: the device runtime may be gone by the time static destructors run.
  static auto& parked = *new std::list<std::unique_ptr<Held>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (newcomer) parked.push_back(std::move(newcomer));
  parked.remove_if([](const std::unique_ptr<Held>& held) { return held->is_unmapped(); });
}

Lease::Mapping Lease::take(const WindowHandle& handle, const std::function<Memory()>& map) {
  std::shared_ptr<SharedFile> file;
  try {
    file = SharedFile::find(handle);
  } catch (const Error&) {
    return {map(), false};
  }
  if (flock(file->descriptor(), LOCK_SH | LOCK_NB) != 0)
    fail(Status::kRuntime, "its owner is freeing the window");
  Memory mapped = map();
  std::byte* const address = mapped.get();
  // Closing the file would not do: a forked child may hold it open.
  auto release = [file, mapped = std::move(mapped)](std::byte* /*address*/) mutable {
    mapped.reset();
    flock(file->descriptor(), LOCK_UN);
    file.reset();
  };
  return {Memory(address, std::move(release)), true};
}

}  // namespace tilemoe
