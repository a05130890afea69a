// Keeps the deadline of a rail's swaps, which no kernel can. It watches the words that kernels
// write in the rank's status, and so works during a graph's replay, and while the caller's thread
// is stuck.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "op_host/exchange/internode/transport.h"
#include "tiling/exchange/window.h"

namespace tilemoe::internode {

class Watchdog {
 public:
  Watchdog(Transport& transport, GroupStatus& status, double timeout_s);

  // Ends the rail for good. Any thread may call it, and the first cause stands.
  void cut(Cut cause);

  // Whether a swap has been under way since the watchdog's last look but one. After a cut,
  // whether it was that swap which was given up.
  bool sees_a_wait() const { return waiting_; }

 private:
  using Clock = std::chrono::steady_clock;

  void watch(const std::stop_token& stop);
  Cut verdict(Clock::time_point now);

  Transport& transport_;
  GroupStatus& status_;
  std::chrono::duration<double> timeout_;
  uint64_t swap_ = 0;  // The latest that it has seen begin,
  Clock::time_point swap_since_;
  Clock::time_point healthy_until_;  // and when it last saw the rank unpoisoned.
  std::atomic<bool> waiting_ = false;
  std::jthread thread_;
};

}  // namespace tilemoe::internode
