#include "op_host/exchange/internode/loopback.h"

#include <algorithm>
#include <span>

namespace tilemoe::internode {

Loopback::Loopback(int32_t rank_size) {
  for (int32_t rank = 0; rank < rank_size; ++rank) ports_.push_back({this, rank});
}

tilemoeTransport Loopback::table(int32_t rank) {
  return {.start = start, .poll = poll, .abort = abort, .user = &ports_[rank]};
}

int Loopback::start(const tilemoeMessage* messages, size_t count, void* port) {
  Port& own = *static_cast<Port*>(port);
  const std::scoped_lock lock(own.network->mutex_);
  for (const tilemoeMessage& message : std::span(messages, count)) {
    const auto* data = static_cast<const std::byte*>(message.data);
    if (message.send) {
      own.network->sent_[{own.rank, message.peer}].emplace_back(data, data + message.bytes);
    } else {
      own.due.push_back(message);
    }
  }
  return 0;
}

int Loopback::poll(int32_t* awaited, void* port) {
  Port& own = *static_cast<Port*>(port);
  Loopback& network = *own.network;
  const std::scoped_lock lock(network.mutex_);
  for (; !own.due.empty(); own.due.erase(own.due.begin())) {
    const tilemoeMessage& message = own.due.front();
    auto& queue = network.sent_[{message.peer, own.rank}];
    *awaited = message.peer;
    if (queue.empty()) return network.ports_[message.peer].closed ? 1 : 0;
    if (queue.front().size() != message.bytes) return 1;
    std::ranges::copy(queue.front(), static_cast<std::byte*>(message.data));
    queue.pop_front();
  }
  *awaited = -1;
  return 0;
}

void Loopback::abort(void* port) {
  Port& own = *static_cast<Port*>(port);
  const std::scoped_lock lock(own.network->mutex_);
  own.due.clear();
  own.closed = true;
}

}  // namespace tilemoe::internode
