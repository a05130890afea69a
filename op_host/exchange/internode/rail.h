// A rank's end of its rail. It hands a plan's frames to the Transport, under a Watchdog.
// op_kernel/exchange/internode/round.h explains the protocol.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "op_host/device.h"
#include "op_host/exchange/internode/transport.h"
#include "op_host/exchange/internode/watchdog.h"
#include "op_host/exchange/private_stream.h"
#include "tiling/exchange/internode/frames.h"

namespace tilemoe::internode {

class Rail {
 public:
  Rail(const Device& device, const GroupShape& shape, std::byte* window, GroupStatus& status,
       std::unique_ptr<Transport> transport, double timeout_s);

  // Swaps a header with every peer and waits for it, so that no call has to connect a pair.
  void connect();

  // Throws unless the Transport can keep to the order of this stream.
  void check_stream(std::string_view op, void* stream) const;

  // A failure is not thrown. It cuts the rail, which the next kernel reports.
  void swap(const Leg& leg, bool exact, void* stream);

  // Gives a stream of the rail's that starts from where `stream` is, for a swap that is deferred.
  void* branch(void* stream);
  // Makes `stream` wait for that swap, if there is one.
  void rejoin(void* stream);

  void abort() { watchdog_->cut(Cut::kAborted); }

  // The ranks on other nodes that a swap is waiting for, or was when it was given up.
  std::vector<int32_t> awaited() const;

  // All that has been enqueued for other nodes. A graph's replays are not counted.
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  int32_t rank_on(int32_t node) const {
    return node * shape_.node_size + shape_.rank % shape_.node_size;
  }
  Cut cut() const { return static_cast<Cut>(std::atomic_ref(status_.cut).load()); }
  void agree_on_verdicts(const Leg& leg);
  bool peers_have_stopped() const;
  void add_pair(int32_t node, void* out, int64_t out_bytes, void* in, int64_t in_bytes);
  void add_header(const Leg& leg, int32_t node);
  void add_headers(const Leg& leg);
  void add_bodies(const Leg& leg, bool has_headers, Sizes sizes);
  void add_verdicts(const Leg& leg);
  void flush(Sizes sizes, void* stream);

  const Device& device_;
  GroupShape shape_;
  int32_t node_;
  int32_t nodes_;
  std::byte* window_;
  GroupStatus& status_;
  double timeout_s_;
  std::vector<tilemoeMessage> messages_;
  std::vector<FrameHeader> headers_;  // The host's copy: [2, nodes], those that left and that came.
  std::atomic<int64_t> bytes_sent_ = 0;
  std::vector<int32_t> doubted_;  // The nodes with which each swap is followed by verdicts.
  PrivateStream own_stream_;      // Also that of connect(), which RCCL remembers.
  bool branched_ = false;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace tilemoe::internode
