// The network of a group whose ranks are threads of one process on the twin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "tilemoe/group.h"

namespace tilemoe::internode {

class Loopback {
 public:
  explicit Loopback(int32_t rank_size);

  // A rank's table, which holds for as long as this lives.
  tilemoeTransport table(int32_t rank);

 private:
  struct Port {
    Loopback* network;
    int32_t rank;
    std::vector<tilemoeMessage> due;  // What it has yet to receive.
    bool closed = false;
  };

  static int start(const tilemoeMessage* messages, size_t count, void* port);
  static int poll(int32_t* awaited, void* port);
  static void abort(void* port);

  std::mutex mutex_;
  std::vector<Port> ports_;
  std::map<std::pair<int32_t, int32_t>, std::deque<std::vector<std::byte>>>
      sent_;  // By (from, to).
};

}  // namespace tilemoe::internode
