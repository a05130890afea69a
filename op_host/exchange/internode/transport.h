// What moves frames along a rail: NCCL or RCCL on GPUs, and on the twin whatever the caller has.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "tilemoe/group.h"

namespace tilemoe::internode {

using Messages = std::span<const tilemoeMessage>;

// Whether later swaps are likely to have the same messages. Both ends of a pair must say the same.
// Passing ones are given only when all earlier swaps have ended.
enum class Sizes { kPassing, kRecurring };

class Transport {
 public:
  virtual ~Transport() = default;

  // Moves all the messages together, in stream order. Those between two ranks match in the order in
  // which they are given. Returns false if it has failed, or was aborted.
  virtual bool swap(Messages messages, Sizes sizes, void* stream) = 0;

  // Whether swap() returns only when the messages have arrived.
  virtual bool blocks() const = 0;

  // Whether an abort in the midst of these messages can hand their peer stale bytes, with no sign.
  virtual bool may_deliver_stale(Messages messages) = 0;

  // Any thread may call the rest at any time, and none of them waits.

  // Whether a swap that was enqueued has failed since.
  virtual bool failed() = 0;
  // Ends the swaps that are under way, and makes all later ones end at once.
  virtual void abort() = 0;
};

// A transport between host memories, which the launching thread polls.
class PolledTransport : public Transport {
 public:
  // `table` is called only from swap(). It keeps `*awaited_node` at the node that it waits for, and
  // at -1 when there is none.
  PolledTransport(const tilemoeTransport& table, int32_t node_size, int32_t* awaited_node)
      : table_(table), node_size_(node_size), awaited_node_(*awaited_node) {}

  bool swap(Messages messages, Sizes sizes, void* stream) override;
  bool blocks() const override { return true; }
  bool may_deliver_stale(Messages /*messages*/) override { return false; }
  bool failed() override { return false; }
  void abort() override { aborted_ = true; }

 private:
  bool goes_on() const;
  bool await();

  tilemoeTransport table_;
  int32_t node_size_;
  std::atomic_ref<int32_t> awaited_node_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace tilemoe::internode
