#include "op_host/exchange/internode/transport.h"

#include <chrono>
#include <thread>

#include "op_host/exchange/host_call.h"

namespace tilemoe::internode {

// Interrupts are checked around each call of the table. Python would otherwise run its signal
// handlers on entering one, where what they raise is lost.
bool PolledTransport::goes_on() const {
  HostCall::check_interrupt();
  return !aborted_;
}

bool PolledTransport::swap(Messages messages, Sizes /*sizes*/, void* /*stream*/) {
  if (goes_on() && table_.start(messages.data(), messages.size(), table_.user) == 0 && await())
    return true;
  HostCall::check_interrupt();
  table_.abort(table_.user);
  return false;
}

bool PolledTransport::await() {
  constexpr int kPollsBeforeSleeping = 16;
  constexpr int32_t kUnset = INT32_MIN;  // A callback that unwinds may return 0 and set nothing.
  for (int64_t polls = 0; goes_on(); ++polls) {
    int32_t peer = kUnset;
    const int error = table_.poll(&peer, table_.user);
    awaited_node_.store(peer < 0 ? -1 : peer / node_size_);
    if (error != 0 || peer < 0) return error == 0 && peer != kUnset;
    if (polls < kPollsBeforeSleeping) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  return false;
}

}  // namespace tilemoe::internode
