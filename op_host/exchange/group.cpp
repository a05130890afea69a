#include "op_host/exchange/group.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <new>
#include <unordered_map>
#include <utility>

#include "op_host/exchange/faults.h"
#include "op_host/exchange/private_stream.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

template <class T>
T load(T& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

const char* step_name(uint32_t step) {
  if (step == kAnnounce) return "announce";
  return step == kTransfer ? "transfer" : "finish";
}

// The largest grid of a collective. The own launches of an op that calls collectives wait for no
// one.
int32_t waiting_blocks(const Plan& plan) {
  int32_t blocks = 0;
  for (const Plan::Appended& call : plan.appended())
    blocks = std::max(blocks, waiting_blocks(*call.plan));
  if (blocks > 0 || plan.steps == 0) return blocks;
  for (const Launch& launch : plan.launches) blocks = std::max(blocks, launch.blocks);
  return blocks;
}

struct Directory {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<Group>> groups;
  int64_t unnamed = 0;
};

// Never destroyed: the device runtime may be gone by the time static destructors run.
Directory& directory() {
  static auto& instance = *new Directory;
  return instance;
}

}  // namespace

Group::Group(const Device& device, const GroupShape& shape, Placement placement, double timeout_s)
    : device_(&device),
      shape_(shape),
      placement_(placement),
      layout_(WindowLayout::of(internode::node_of(shape))),
      low_latency_(LowLatencyWindow::of(internode::node_of(shape))),
      window_bytes_(internode::FrameWindow::of(shape).end),
      timeout_s_(timeout_s),
      status_(device.backend->allocate_host_visible(device.id.index, sizeof(GroupStatus))),
      trace_(Trace::start(device, shape)) {
  new (status_.get()) GroupStatus{};
  allocate_window();
}

void Group::allocate_window() {
  Lease::free_parked();
  memory_ = device_->backend->allocate_window(device_->id.index, window_bytes(), handle_);
  if (placement_.one_process) return;
  // Peers that are waiting for this rank's next call must not time out meanwhile.
  const double wait_s = std::min(timeout_s_ / 8, 1.0);
  const auto lease = std::make_shared<Lease>(memory_, wait_s, lease_handle_);
  lease_ = lease.get();
  memory_ = Memory(lease, memory_.get());
}

void Group::connect(std::vector<Memory> windows, Epoch first_epoch) {
  windows_ = std::move(windows);
  const int32_t ranks = shape_.node_size;
  const Epoch before = first_epoch - 1;
  const Epoch forever = first_epoch + (Epoch{1} << 62);

  std::vector<std::byte> image(layout_.recv_x.offset);
  void* base = image.data();
  layout_.control.in(base)->announced = static_cast<int32_t>(first_epoch);
  layout_.control.in(base)->last_warning = before;
  std::fill_n(layout_.epochs.in(base), kMaxExchangeBlocks, first_epoch);
  std::fill_n(layout_.barriers.in(base), kBarrierCount * layout_.max_blocks, before);
  for (int32_t peer = 0; peer < ranks; ++peer) {
    // A failed rank's flags are up for good, its headers are blank, and what is posted to it goes
    // to a stand-in for the head of its window. So the protocol need not know of it.
    const Epoch raised = windows_[peer] ? before : forever;
    if (!windows_[peer]) {
      shape_.failed.add(peer);
      windows_[peer] = device_->backend->allocate(device_->id.index, image.size());
    }
    layout_.peers.in(base)[peer] = windows_[peer].get();
    std::fill_n(layout_.done_flags.in(base) + peer * layout_.max_blocks, layout_.max_blocks,
                raised);
    for (const int64_t box : {peer, ranks + peer})
      *Region<Epoch>{layout_.mailboxes.offset + box * layout_.mailbox_bytes}.in(base) = raised;
  }
  PrivateStream(*device_).copy(window(), base, image.size());
}

void Group::open_rail(const tilemoeTransport& table, std::shared_ptr<void> owner) {
  transport_owner_ = std::move(owner);
  open_rail(std::make_unique<internode::PolledTransport>(table, shape_.node_size,
                                                         &reports().awaited_node));
}

void Group::open_rail(std::unique_ptr<internode::Transport> transport) {
  rail_ = std::make_unique<internode::Rail>(*device_, shape_, window(), reports(),
                                            std::move(transport), timeout_s_);
}

std::span<std::byte> Group::buffer(std::string_view name) const {
  if (rail_) refuse("a group that spans nodes has no buffer '", name, "'");
  const auto bytes = [&](auto buffer) { return std::span(window() + buffer.offset, buffer.bytes); };
  if (name == "recv_x") return bytes(layout_.recv_x);
  if (name == "recv_scales") return bytes(layout_.recv_scales);
  if (name == "recv_topk_ids") return bytes(layout_.recv_topk_ids);
  if (name == "recv_topk_weights") return bytes(layout_.recv_topk_weights);
  if (name == "recv_src") return bytes(layout_.recv_src);
  if (name == "combine_x") return bytes(layout_.combine_x);
  if (name == "ll_recv_x") return bytes(low_latency_.recv_x);
  if (name == "ll_recv_scales") return bytes(low_latency_.recv_scales);
  if (name == "ll_recv_topk_ids") return bytes(low_latency_.recv_topk_ids);
  if (name == "ll_recv_topk_weights") return bytes(low_latency_.recv_topk_weights);
  if (name == "ll_recv_src") return bytes(low_latency_.recv_src);
  if (name == "ll_combine_x") return bytes(low_latency_.combine_x);
  refuse("a group has no buffer '", name, "'");
}

// Kernels number the ranks from their node's first.
FaultError Group::error_of(Fault fault) const {
  const int32_t first = shape_.rank - shape_.rank % shape_.node_size;
  fault.reporter += first;
  fault.peer += first;
  return FaultError(fault);
}

void Group::check_poison() const {
  GroupStatus& status = reports();
  if (load(status.poison.posted) != 0) throw error_of(status.poison.fault);
  if (load(status.aborted) != 0)
    throw FaultError({.kind = FaultKind::kAborted, .reporter = shape_.rank});
}

void Group::check() {
  check_poison();
  GroupStatus& status = reports();
  if (load(status.warning.posted) != 0) {
    const Fault fault = status.warning.fault;
    std::atomic_ref(status.warning.posted).store(0, std::memory_order_release);
    throw error_of(fault);
  }
}

void Group::abort() {
  std::atomic_ref(reports().aborted).store(1);
  call_aborted_ = true;
  if (rail_) rail_->abort();
}

void Group::retire() {
  // Freed last, when no peer is waiting any more.
  const std::shared_ptr<Group> predecessor = std::move(predecessor_);

  // A poisoned rank's kernels have left their notices already.
  if (std::exchange(retired_, true) || load(reports().poison.posted) != 0) return;
  const FaultNotice notice{.posted = 1,
                           .fault = {.kind = FaultKind::kLeft, .reporter = shape_.rank}};
  const PrivateStream stream(*device_);
  for (const Memory& window : windows_) {
    FaultNotice& theirs = layout_.notices.in(window.get())[shape_.rank];
    stream.copy(&theirs.fault, &notice.fault, sizeof(notice.fault));
    stream.copy(&theirs.posted, &notice.posted, sizeof(notice.posted));
  }
}

tilemoeGroupStatus Group::status() const {
  GroupStatus& status = reports();
  tilemoeGroupStatus out{};
  out.op = collective_name(load(status.op));
  out.epoch = load(status.epoch);
  out.poisoned = load(status.poison.posted) != 0 || load(status.aborted) != 0;
  const int32_t first = shape_.rank - shape_.rank % shape_.node_size;
  for (int32_t peer = 0; peer < shape_.node_size; ++peer) {
    if (load(status.awaited[peer]) != 0) out.awaited[out.awaited_count++] = first + peer;
  }
  if (!rail_) return out;
  for (const int32_t peer : rail_->awaited()) out.awaited[out.awaited_count++] = peer;
  std::sort(out.awaited, out.awaited + out.awaited_count);
  return out;
}

// A collective's blocks wait for each other, and each fills a core.
void Group::check_residency(std::string_view op, const Plan& plan, void* stream) const {
  const std::optional<int32_t> cores = device_->backend->stream_cores(device_->id.index, stream);
  if (const int32_t blocks = cores ? waiting_blocks(plan) : 0; cores && blocks > *cores) {
    refuse(op, ": its ", blocks, " blocks wait for each other, but the stream has only ", *cores,
           " cores; set blocks to at most that on every rank");
  }
}

void Group::admit(std::string_view op, const Plan& plan, void* stream, Context& context) {
  if (retired_) refuse(op, ": the group was given up for a recovery");
  try {
    // Between nodes a step may be only part of a round, and the bad data may be its own.
    rail_&& next_step_ != kAnnounce ? check_poison() : check();
  } catch (const FaultError& error) {
    if (error.status() != Status::kInvalidData) throw;
    throw FaultError(error.fault(), concat(". This ", op, " was not launched; call it again"));
  }
  check_residency(op, plan, stream);
  if (rail_) rail_->check_stream(op, stream);
  const uint32_t first = plan.steps & -plan.steps;
  if (next_step_ != kAnnounce && (op != open_op_ || first != next_step_)) {
    refuse(op, ": a ", open_op_, " is in flight on this rank, and its ", step_name(next_step_),
           " step must come next; receive it first");
  }
  if (first != next_step_)
    refuse(op, ": its ", step_name(first), " step was launched with nothing in flight");
  context.window = window();
  context.status = &reports();
  if (trace_) context.trace = trace_->ring();
  // A peer on the node may itself be waiting for another node, and must be the first to give up.
  context.timeout_ns = static_cast<uint64_t>(timeout_s_ * (rail_ ? 1.125e9 : 1e9));
  context.captured = rail_ && device_->backend->captures(device_->id.index, stream);
}

void Group::launched(std::string_view op, uint32_t steps) {
  open_op_ = op;
  next_step_ = (steps & kFinish) != 0 ? kAnnounce : std::bit_floor(steps) << 1;
}

std::string publish_group(const std::shared_ptr<Group>& group, std::string name) {
  Directory& all = directory();
  const std::scoped_lock lock(all.mutex);
  if (const auto old = all.groups.find(name); old != all.groups.end() && !old->second->retired())
    refuse("a group named '", name, "' already exists in this process");
  if (name.empty()) {
    do name = concat("group", all.unnamed++);
    while (all.groups.contains(name));
  }
  all.groups[name] = group;
  return name;
}

void withdraw_group(const Group& group, const std::string& name) {
  Directory& all = directory();
  const std::scoped_lock lock(all.mutex);
  const auto found = all.groups.find(name);
  if (found != all.groups.end() && found->second.get() == &group) all.groups.erase(found);
}

std::shared_ptr<Group> find_group(const std::string& name) {
  Directory& all = directory();
  const std::scoped_lock lock(all.mutex);
  const auto found = all.groups.find(name);
  if (found == all.groups.end()) refuse("there is no open group named '", name, "'");
  return found->second;
}

}  // namespace tilemoe
