// A thread's stay in a call on one rank: it keeps other threads out, and can be interrupted.
#pragma once

#include <chrono>
#include <string_view>

namespace tilemoe {

class Group;

class HostCall {
 public:
  // Throws if another call is under way on the rank.
  HostCall(Group& group, std::string_view name);
  HostCall(const HostCall&) = delete;
  HostCall& operator=(const HostCall&) = delete;
  ~HostCall();

  // The static functions act on the calling thread's innermost call and its interrupt check.
  static void set_interrupt_check(bool (*check)());
  // Host waits call this often. It aborts the group if the thread's interrupt check says so.
  static void poll_interrupt();
  // The same, but it asks however recently it has.
  static void check_interrupt();
  static void throw_if_interrupted();
  // For a wait that no kernel makes. It also throws if another thread has aborted the group.
  static void throw_if_aborted();

 private:
  using Clock = std::chrono::steady_clock;

  Group& group_;
  std::string_view name_;
  HostCall* outer_;  // An interrupt check may itself make calls.
  Clock::time_point next_poll_;
  bool interrupted_ = false;
};

}  // namespace tilemoe
