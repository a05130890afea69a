#include "op_host/exchange/internode/watchdog.h"

namespace tilemoe::internode {
namespace {

constexpr auto kPeriod = std::chrono::milliseconds(20);

template <class T>
T acquire(T& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

}  // namespace

Watchdog::Watchdog(Transport& transport, GroupStatus& status, double timeout_s)
    : transport_(transport),
      status_(status),
      timeout_(timeout_s),
      swap_since_(Clock::now()),
      healthy_until_(swap_since_),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

// An aborted swap looks complete, so kernels must be able to see the cause before it ends.
void Watchdog::cut(Cut cause) {
  uint32_t none = 0;
  if (std::atomic_ref(status_.cut).compare_exchange_strong(none, static_cast<uint32_t>(cause)))
    transport_.abort();
}

void Watchdog::watch(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
    if (acquire(status_.cut) != 0) return;
    if (const Cut cause = verdict(Clock::now()); cause != Cut::kNone) return cut(cause);
  }
}

Cut Watchdog::verdict(Clock::time_point now) {
  // A poisoned rank's peers may have stopped. It gets a little time to tell them of a disagreement;
  // of an absence they learn by themselves.
  if (acquire(status_.poison.posted) == 0) {
    healthy_until_ = now;
  } else if (const FaultKind kind = status_.poison.fault.kind;
             kind == FaultKind::kTimeout || kind == FaultKind::kAborted ||
             now - healthy_until_ >= timeout_ / 8) {
    waiting_ = false;  // The fault lies elsewhere.
    return Cut::kLate;
  }

  const uint64_t begun = acquire(status_.swap_begun);
  waiting_ = begun == swap_ && begun != acquire(status_.swap_ended);
  if (!waiting_) {
    swap_ = begun;
    swap_since_ = now;
    return Cut::kNone;
  }
  if (transport_.failed()) return Cut::kLost;
  return now - swap_since_ >= timeout_ ? Cut::kLate : Cut::kNone;
}

}  // namespace tilemoe::internode
