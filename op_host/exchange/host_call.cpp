#include "op_host/exchange/host_call.h"

#include <utility>

#include "op_host/exchange/faults.h"
#include "op_host/exchange/group.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

constexpr auto kPollPeriod = std::chrono::milliseconds(50);

thread_local HostCall* current = nullptr;
thread_local bool (*interrupt_check)() = nullptr;

}  // namespace

HostCall::HostCall(Group& group, std::string_view name)
    : group_(group), name_(name), outer_(current) {
  if (group.in_call_.test_and_set(std::memory_order_acquire))
    refuse(name, ": another thread is in a call on this rank, which makes one call at a time");
  group.call_aborted_.store(false, std::memory_order_relaxed);
  current = this;
}

HostCall::~HostCall() {
  current = outer_;
  group_.in_call_.clear(std::memory_order_release);
}

void HostCall::set_interrupt_check(bool (*check)()) { interrupt_check = check; }

void HostCall::poll_interrupt() {
  if (current == nullptr || current->interrupted_ || interrupt_check == nullptr) return;
  const Clock::time_point now = Clock::now();
  // The first period starts here, so that a short wait costs no check.
  if (current->next_poll_ == Clock::time_point()) current->next_poll_ = now + kPollPeriod;
  if (now < current->next_poll_) return;
  current->next_poll_ = now + kPollPeriod;
  check_interrupt();
}

void HostCall::check_interrupt() {
  if (current == nullptr || current->interrupted_ || interrupt_check == nullptr) return;
  current->interrupted_ = interrupt_check();
  if (current->interrupted_) current->group_.abort();
}

void HostCall::throw_if_interrupted() {
  if (current != nullptr && current->interrupted_)
    fail(Status::kInterrupted, current->name_, ": the wait was interrupted; the group is poisoned");
}

void HostCall::throw_if_aborted() {
  throw_if_interrupted();
  if (current != nullptr && current->group_.call_aborted_)
    throw FaultError({.kind = FaultKind::kAborted, .reporter = current->group_.shape().rank});
}

}  // namespace tilemoe
