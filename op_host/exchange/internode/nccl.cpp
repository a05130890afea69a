#include "op_host/exchange/internode/nccl.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "tiling/error.h"

namespace tilemoe::internode {
namespace {

using Clock = std::chrono::steady_clock;

// For what has been sent to leave, when a group is destroyed.
constexpr auto kFlushTime = std::chrono::seconds(1);

struct Search {
  std::string stem;
  std::string path;
};

void* open_library(const std::string& stem, const std::string& soname) {
  Search search{stem, soname};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* data) {
        Search& wanted = *static_cast<Search*>(data);
        const std::string name = std::filesystem::path(library->dlpi_name).filename();
        if (!name.starts_with(wanted.stem + ".so")) return 0;
        wanted.path = library->dlpi_name;
        return 1;
      },
      &search);
  void* library = dlopen(search.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(Status::kUnavailable, "GPUs on several nodes need ", dlerror());
  return library;
}

}  // namespace

NcclApi NcclApi::load(int32_t platform) {
  void* library = platform == TILEMOE_ROCM ? open_library("librccl", "librccl.so.1")
                                           : open_library("libnccl", "libnccl.so.2");
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr)
      fail(Status::kUnavailable, "NCCL has no ", name, "; 2.14 or later is needed");
  };
  NcclApi api{};
  find(api.get_error_string, "ncclGetErrorString");
  find(api.get_unique_id, "ncclGetUniqueId");
  find(api.comm_init_rank_config, "ncclCommInitRankConfig");
  find(api.comm_get_async_error, "ncclCommGetAsyncError");
  find(api.comm_finalize, "ncclCommFinalize");
  find(api.comm_destroy, "ncclCommDestroy");
  find(api.comm_abort, "ncclCommAbort");
  find(api.group_start, "ncclGroupStart");
  find(api.group_end, "ncclGroupEnd");
  find(api.send, "ncclSend");
  find(api.recv, "ncclRecv");
  return api;
}

NcclApi::UniqueId NcclApi::new_id() const {
  UniqueId id{};
  if (const int result = get_unique_id(&id); result != kSuccess)
    fail(Status::kRuntime, "ncclGetUniqueId failed: ", get_error_string(result));
  return id;
}

struct NcclTransport::Communicator {
  NcclApi api;
  const Device* device;
  std::mutex mutex;
  void* handle = nullptr;  // Null once it has been handed to ncclCommAbort or ncclCommDestroy.
  Gate gate;               // Shut as soon as an abort is asked for.
  std::atomic_flag ending;

  // A thread that has chosen no device would start a context on device 0.
  void on_device(const std::function<void()>& work) const {
    device->backend->on_device(device->id.index, work);
  }

  int state() const {
    int result = NcclApi::kSuccess;
    const int asked = api.comm_get_async_error(handle, &result);
    return asked == NcclApi::kSuccess ? result : asked;
  }

  // Under the lock, waits for NCCL's own thread to end the last call. Returns whether it succeeded.
  bool settles(Clock::time_point deadline = Clock::time_point::max()) const {
    while (!gate.is_shut() && Clock::now() < deadline) {
      if (const int result = state(); result != NcclApi::kInProgress)
        return result == NcclApi::kSuccess;
      std::this_thread::yield();
    }
    return false;
  }

  // The life of the thread that ends it. That chooses its device at the start, since the caller may
  // later be stuck in CUDA, behind the very kernel that the abort is to free.
  void await_end() {
    on_device([&] {
      ending.wait(false);
      std::unique_lock lock(mutex);
      if (handle == nullptr) return;
      const Clock::time_point deadline = Clock::now() + kFlushTime;
      const bool flushed =
          settles(deadline) && accepted(api.comm_finalize(handle)) && settles(deadline);
      void* const last = std::exchange(handle, nullptr);
      lock.unlock();
      gate.shut();
      (flushed ? api.comm_destroy : api.comm_abort)(last);
    });
  }

  void end() {
    ending.test_and_set();
    ending.notify_one();
  }

  static bool accepted(int result) {
    return result == NcclApi::kSuccess || result == NcclApi::kInProgress;
  }
};

NcclTransport::NcclTransport(const NcclApi& api, const NcclApi::UniqueId& id, const Device& device,
                             Graphs& graphs, const GroupShape& shape)
    : shared_(std::make_shared<Communicator>(api, &device)),
      node_size_(shape.node_size),
      switches_(device),
      graphs_(std::in_place, device, graphs, shared_->gate, switches_,
              std::bind_front(&NcclTransport::enqueue, this)) {
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING"); blocking && *blocking == '1')
    refuse("NCCL_COMM_BLOCKING is 1, but a blocking communicator cannot be aborted; unset it");
  NcclApi::Config config;
  int result = NcclApi::kSuccess;
  shared_->on_device([&] {
    result = api.comm_init_rank_config(&shared_->handle, shape.rank_size / node_size_, id,
                                       shape.rank / node_size_, &config);
  });
  std::packaged_task<void()> ender([shared = shared_] { shared->await_end(); });
  ended_ = ender.get_future();
  std::thread(std::move(ender)).detach();
  if (Communicator::accepted(result)) return;
  abort();
  fail(Status::kRuntime, "ncclCommInitRankConfig failed: ", api.get_error_string(result),
       "; NCCL_DEBUG=WARN shows why");
}

NcclTransport::~NcclTransport() {
  graphs_.reset();
  if (shared_->gate.is_shut()) return;
  shared_->end();
  ended_.wait_for(2 * kFlushTime);
}

bool NcclTransport::swap(Messages messages, Sizes sizes, void* stream) {
  const Device& device = *shared_->device;
  if (device.backend->captures(device.id.index, stream)) return graphs_->capture(messages, stream);
  return sizes == Sizes::kRecurring ? graphs_->replay(messages, stream) : enqueue(messages, stream);
}

// An aborted kernel posts its remaining chunks without their data. The proxy has ended by then and
// sends none of them, but a peer across NVLink or shared memory gets them from the kernel itself.
// A profiler plugin uses the proxy for every pair, and so hides which are which.
bool NcclTransport::may_deliver_stale(Messages messages) {
  const bool profiled = std::getenv("NCCL_PROFILER_PLUGIN") != nullptr ||
                        dlopen("libnccl-profiler.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  return profiled || !graphs_->need_the_proxy(messages);
}

bool NcclTransport::enqueue(Messages messages, void* stream) {
  Communicator& comm = *shared_;
  const NcclApi& api = comm.api;
  bool ok = false;
  comm.on_device([&] {
    const std::scoped_lock lock(comm.mutex);
    if (comm.handle == nullptr || !comm.settles() || !Communicator::accepted(api.group_start()))
      return;
    ok = true;
    for (const auto& [peer, sends, data, bytes] : messages) {
      const int node = peer / node_size_;
      ok = ok && Communicator::accepted(
                     sends ? api.send(data, bytes, NcclApi::kInt8, node, comm.handle, stream)
                           : api.recv(data, bytes, NcclApi::kInt8, node, comm.handle, stream));
    }
    // The kernel is in the stream only when the call has settled, so nothing may follow before.
    ok = Communicator::accepted(api.group_end()) && ok && comm.settles();
  });
  return ok;
}

bool NcclTransport::failed() {
  const std::unique_lock lock(shared_->mutex, std::try_to_lock);
  return lock && shared_->handle != nullptr && !Communicator::accepted(shared_->state());
}

void NcclTransport::abort() {
  shared_->gate.shut();
  switches_.turn_off();
  shared_->end();
}

}  // namespace tilemoe::internode
