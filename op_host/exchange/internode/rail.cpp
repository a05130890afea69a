#include "op_host/exchange/internode/rail.h"

#include <algorithm>
#include <utility>

#include "tiling/error.h"

namespace tilemoe::internode {
namespace {

// NCCL takes seconds to start, which a short timeout is not meant to cover.
constexpr double kLeastConnectS = 30;

bool same_terms(const FrameHeader& a, const FrameHeader& b) {
  for (int32_t term = 0; term < kTermCount; ++term) {
    if (!is_identity(term) && a.terms[term] != b.terms[term]) return false;
  }
  return true;
}

}  // namespace

Rail::Rail(const Device& device, const GroupShape& shape, std::byte* window, GroupStatus& status,
           std::unique_ptr<Transport> transport, double timeout_s)
    : device_(device),
      shape_(shape),
      node_(shape.rank / shape.node_size),
      nodes_(shape.rank_size / shape.node_size),
      window_(window),
      status_(status),
      timeout_s_(timeout_s),
      headers_(2 * static_cast<size_t>(nodes_)),
      own_stream_(device),
      transport_(std::move(transport)),
      watchdog_(std::make_unique<Watchdog>(*transport_, status, timeout_s)) {
  messages_.reserve(4 * static_cast<size_t>(nodes_));
  status.awaited_node = -1;
  status.swap_timeout_ms = static_cast<uint64_t>(timeout_s * 1e3);
}

void Rail::connect() {
  const double wait_s = transport_->blocks() ? timeout_s_ : std::max(timeout_s_, kLeastConnectS);
  watchdog_ = std::make_unique<Watchdog>(*transport_, status_, wait_s);
  std::atomic_ref(status_.swap_begun).store(1);
  const Leg leg = FrameWindow::of(shape_).leg(kOutward, nodes_);
  add_headers(leg);
  flush(Sizes::kPassing, own_stream_.get());
  own_stream_.wait();
  agree_on_verdicts(leg);
  if (cut() != Cut::kNone) {
    const auto name = [](int32_t rank) { return concat("rank ", rank); };
    fail(Status::kTimeout, "rank ", shape_.rank, " could not connect to ",
         join(awaited(), name, " or "), transport_->blocks() ? "" : "; NCCL_DEBUG=WARN shows why");
  }
  std::atomic_ref(status_.swap_ended).store(1);
  watchdog_ = std::make_unique<Watchdog>(*transport_, status_, timeout_s_);
  bytes_sent_ = 0;
}

// A pair has verdicts if either end wants them, which it says in a header that is otherwise blank.
void Rail::agree_on_verdicts(const Leg& leg) {
  for (int32_t node = 0; node < nodes_; ++node) {
    if (node == node_) continue;
    add_header(leg, node);
    headers_[node].cut = transport_->may_deliver_stale(messages_) ? 1 : 0;
    messages_.clear();
  }
  const size_t bytes = headers_.size() * sizeof(FrameHeader);
  own_stream_.copy(leg.headers_out.in(window_), headers_.data(), bytes);
  add_headers(leg);
  flush(Sizes::kPassing, own_stream_.get());
  own_stream_.copy(headers_.data(), leg.headers_out.in(window_), bytes);
  for (int32_t node = 0; node < nodes_; ++node) {
    if (headers_[node].cut != 0 || headers_[nodes_ + node].cut != 0) doubted_.push_back(node);
  }
}

// A non-blocking communicator launches from a thread of its own, which has another default stream.
void Rail::check_stream(std::string_view op, void* stream) const {
  constexpr uintptr_t kStreamPerThread = 2;  // In CUDA and in HIP.
  if (!transport_->blocks() && reinterpret_cast<uintptr_t>(stream) == kStreamPerThread)
    refuse(op, ": between nodes, the per-thread default stream cannot be used; create a stream");
}

// Where the host has the headers anyway, it keeps bodies of unequal sizes from the Transport.
void Rail::swap(const Leg& leg, bool exact, void* stream) {
  if (peers_have_stopped()) return;
  const bool reads_headers = exact || transport_->blocks();
  add_headers(leg);
  if (reads_headers) {
    flush(Sizes::kRecurring, stream);
    device_.backend->copy(device_.id.index, headers_.data(), leg.headers_out.in(window_),
                          headers_.size() * sizeof(FrameHeader), stream);
    add_bodies(leg, reads_headers, Sizes::kPassing);
    flush(Sizes::kPassing, stream);
  }
  add_bodies(leg, reads_headers, Sizes::kRecurring);
  flush(Sizes::kRecurring, stream);
  add_verdicts(leg);
  flush(Sizes::kRecurring, stream);
}

void* Rail::branch(void* stream) {
  device_.backend->join(device_.id.index, stream, own_stream_.get());
  branched_ = true;
  return own_stream_.get();
}

void Rail::rejoin(void* stream) {
  if (std::exchange(branched_, false))
    device_.backend->join(device_.id.index, own_stream_.get(), stream);
}

// All ranks find a difference of terms at once, and their plans may have other swaps after it. A
// GPU has those in its stream already, and leaves them to the Watchdog.
bool Rail::peers_have_stopped() const {
  return transport_->blocks() && std::atomic_ref(status_.poison.posted).load() != 0 &&
         status_.poison.fault.kind == FaultKind::kSignature;
}

void Rail::add_pair(int32_t node, void* out, int64_t out_bytes, void* in, int64_t in_bytes) {
  if (in_bytes > 0) messages_.push_back({rank_on(node), false, in, static_cast<size_t>(in_bytes)});
  if (out_bytes > 0)
    messages_.push_back({rank_on(node), true, out, static_cast<size_t>(out_bytes)});
}

void Rail::add_header(const Leg& leg, int32_t node) {
  add_pair(node, leg.headers_out.in(window_) + node, sizeof(FrameHeader),
           leg.headers_in.in(window_) + node, sizeof(FrameHeader));
}

void Rail::add_headers(const Leg& leg) {
  for (int32_t node = 0; node < nodes_; ++node) {
    if (node != node_) add_header(leg, node);
  }
}

// Those of exact sizes are passing, and whole ones recur.
void Rail::add_bodies(const Leg& leg, bool has_headers, Sizes sizes) {
  for (int32_t node = 0; node < nodes_; ++node) {
    const FrameHeader& out = headers_[node];
    const FrameHeader& in = headers_[nodes_ + node];
    if (node == node_ || (has_headers && !same_terms(out, in))) continue;
    const bool exact = has_headers && out.exact != 0 && in.exact != 0;
    if (exact != (sizes == Sizes::kPassing)) continue;
    const auto bytes = [&](const FrameHeader& header) {
      return exact ? std::min(header.used, leg.pitch) : leg.pitch;
    };
    add_pair(node, leg.out.in(window_) + node * leg.pitch, bytes(out),
             leg.in.in(window_) + node * leg.pitch, bytes(in));
  }
}

void Rail::add_verdicts(const Leg& leg) {
  for (const int32_t node : doubted_) {
    uint32_t& theirs = leg.headers_in.in(window_)[node].cut;
    add_pair(node, &status_.cut, sizeof(status_.cut), &theirs, sizeof(theirs));
  }
}

void Rail::flush(Sizes sizes, void* stream) {
  if (cut() == Cut::kNone && !messages_.empty()) {
    for (const tilemoeMessage& message : messages_)
      bytes_sent_ += message.send ? static_cast<int64_t>(message.bytes) : 0;
    if (!transport_->swap(messages_, sizes, stream)) watchdog_->cut(Cut::kLost);
  }
  messages_.clear();
}

std::vector<int32_t> Rail::awaited() const {
  const int32_t known = std::atomic_ref(status_.awaited_node).load();
  if (known >= 0) return {rank_on(known)};
  std::vector<int32_t> ranks;
  if (transport_->blocks() || (cut() != Cut::kLost && !watchdog_->sees_a_wait())) return ranks;
  for (int32_t node = 0; node < nodes_; ++node) {
    if (node != node_) ranks.push_back(rank_on(node));
  }
  return ranks;
}

}  // namespace tilemoe::internode
