#include "op_host/exchange/internode/swap_graphs.h"

#include <algorithm>
#include <new>
#include <tuple>

namespace tilemoe::internode {

Graphs::Callback Gate::before(Graphs::Callback guarded) {
  const auto pass = [](void* data) {
    const Entry& entry = *static_cast<const Entry*>(data);
    if (!entry.gate->is_shut()) entry.guarded.function(entry.guarded.data);
  };
  const std::pair key{guarded.data, reinterpret_cast<uintptr_t>(guarded.function)};
  return {pass, &entries_.try_emplace(key, Entry{this, guarded}).first->second};
}

Switches::Switches(const Device& device)
    : memory_(device.backend->allocate_host_visible(device.id.index, sizeof(Words))),
      words_(new(memory_.get()) Words{}) {}

Graphs::Switch Switches::next() {
  const uint32_t stamp = ++count_;
  return {&words_->off, &words_->has_run[stamp % words_->has_run.size()], stamp};
}

SwapGraphs::SwapGraphs(const Device& device, Graphs& graphs, Gate& gate, Switches& switches,
                       Enqueue enqueue)
    : device_(device.id.index),
      graphs_(graphs),
      gate_(gate),
      switches_(switches),
      enqueue_(std::move(enqueue)),
      recorder_(device) {}

bool SwapGraphs::Order::operator()(Messages a, Messages b) const {
  const auto fields = [](const tilemoeMessage& m) {
    return std::tuple(m.bytes, reinterpret_cast<uintptr_t>(m.data), m.peer, m.send);
  };
  return std::ranges::lexicographical_compare(a, b, {}, fields, fields);
}

SwapGraphs::Gated SwapGraphs::gated(Messages messages, void* stream,
                                    const Graphs::Kernels& earlier) {
  Gated swap;
  const auto guard = [&](Graphs::Callback callback) {
    swap.has_host_node = true;
    return gate_.before(callback);
  };
  swap.kernels = graphs_.intercept(
      device_, stream, [&] { swap.ok = enqueue_(messages, stream); }, guard, earlier);
  return swap;
}

bool SwapGraphs::capture(Messages messages, void* stream) {
  Gated swap = gated(messages, stream, captured_.front());
  for (void* kernel : swap.kernels.nodes)
    graphs_.add_switch(device_, stream, kernel, switches_.next(), captured_.front());
  std::shift_left(captured_.begin(), captured_.end(), 1);
  captured_.back() = std::move(swap.kernels);
  return swap.ok;
}

bool SwapGraphs::replay(Messages messages, void* stream) {
  auto found = recordings_.find(messages);
  if (found == recordings_.end()) {
    Graphs::Executable graph = graphs_.record(
        device_, recorder_.get(), [&] { return gated(messages, recorder_.get(), {}).ok; });
    if (!graph) return false;
    if (recordings_.size() == kMostRecordings) {
      recordings_.erase(std::ranges::min_element(
          recordings_, {}, [](const auto& entry) { return entry.second.last_used; }));
    }
    found = recordings_.try_emplace({messages.begin(), messages.end()}, std::move(graph), 0).first;
  }
  found->second.last_used = ++replays_;
  graphs_.replay(device_, found->second.graph, stream);
  return true;
}

bool SwapGraphs::need_the_proxy(Messages messages) {
  bool needed = false;
  graphs_.record(device_, recorder_.get(), [&] {
    needed = gated(messages, recorder_.get(), {}).has_host_node;
    return false;  // The graph is not wanted.
  });
  return needed;
}

}  // namespace tilemoe::internode
