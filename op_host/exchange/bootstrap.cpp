// Rounds, each a step on every rank followed by an all-gather: agree on the settings, allocate the
// windows, map those of the node, and between nodes connect the rails. A step's failure travels in
// its round's message, so that no rank is left waiting in the next round. If ranks of a node cannot
// map each other's windows, the nodes are split and all start again from the allocation.
#include "op_host/exchange/bootstrap.h"

#include <algorithm>
#include <string>
#include <utility>

#include "op_host/exchange/internode/loopback.h"
#include "op_host/exchange/internode/nccl.h"
#include "op_host/exchange/rank_info.h"
#include "op_host/exchange/topology.h"
#include "tiling/error.h"
#include "tiling/runtime/shared_file.h"

namespace tilemoe {
namespace {

using internode::Loopback;
using internode::NcclApi;

// One rank on its way into a group.
class Bootstrap {
 public:
  // Ranks that are made together in one process have a `loopback`, and cannot wait for each other.
  Bootstrap(const tilemoeGroupConfig& config, const tilemoeGroupOption* options, int32_t rank,
            int32_t rank_size, std::shared_ptr<Loopback> loopback = nullptr)
      : config_(config), options_(options), loopback_(std::move(loopback)) {
    info_.rank = rank;
    info_.settings[kRankSize] = rank_size;
  }

  bool done() const { return step_ == Step::kDone; }

  // Does this rank's step of a round. `ranks` is what the previous round's all-gather returned.
  const RankInfo& play(std::span<const RankInfo> ranks) {
    info_.outcome = Outcome::of([&] {
      if (step_ == Step::kIntroduce) introduce();
      if (step_ == Step::kAllocate) allocate(ranks);
      if (step_ == Step::kMap) map(ranks);
      if (step_ == Step::kOfferRail) offer_rail();
      if (step_ == Step::kConnectRail) connect_rail(ranks);
    });
    return info_;
  }

  // Chooses the next step from the round's all-gather, as every rank does. Throws if there is none.
  void advance(std::span<const RankInfo> ranks) {
    if (step_ == Step::kMap && splits_nodes(ranks)) {
      step_ = Step::kAllocate;
      return;
    }
    check_ranks(ranks);
    if (step_ == Step::kIntroduce) node_size_ = node_size_of(ranks);
    const bool has_rail = node_size_ < std::ssize(ranks);
    step_ = step_ == Step::kMap && !has_rail ? Step::kDone : Step{static_cast<int>(step_) + 1};
  }

  std::unique_ptr<Membership> finish(std::span<const RankInfo> ranks) {
    if (!std::ranges::all_of(node_in(ranks), &RankInfo::holds_leases)) group_->pin_window();
    return std::move(membership_);
  }

 private:
  enum class Step { kIntroduce, kAllocate, kMap, kOfferRail, kConnectRail, kDone };

  bool on_twin() const { return config_.device.platform == TILEMOE_CPU; }

  std::span<const RankInfo> node_in(std::span<const RankInfo> ranks) const {
    return ranks.subspan(info_.rank - info_.rank % node_size_, node_size_);
  }

  void introduce() {
    info_.settings = settings_of(config_, options_, info_.settings[kRankSize]);
    timeout_s_ = timeout_of(config_);
    table_ = transport_of(config_, options_);
    if (loopback_ && table_ != nullptr) refuse("ranks that are made together take no transport");
    info_.can_span = on_twin() ? table_ != nullptr || loopback_ : !loopback_;

    device_ = &open_device(config_.device);
    info_.environment = Environment::of_this_process();
    info_.process = process_token();
    info_.bus_id.assign(device_->info.bus_id);
    info_.cores = device_->info.platform.cores;
    info_.xcds = device_->info.platform.xcds();
  }

  void allocate(std::span<const RankInfo> ranks) {
    GroupShape shape = shape_of(info_.settings, info_.rank, block_limits(ranks), node_size_);
    const bool spans = internode::spans_nodes(shape);
    if (spans && !info_.can_span) {
      refuse("the ranks are on ", shape.rank_size / node_size_, " nodes, which ",
             on_twin() ? "on the CPU twin need the option 'transport'"
                       : "on GPUs need a process for each rank");
    }
    shape.one_device = are_streams_of_one_device(ranks);
    Placement placement = placement_of(info_, node_in(ranks));
    placement.split = !why_split_.empty();
    membership_.reset();
    group_.reset();
    group_ = std::make_shared<Group>(*device_, shape, placement, timeout_s_);
    info_.window = Address::offer(*group_);
    if (info_.rank != 0 || spans) return;
    WindowHandle handle{};
    board_ = SharedFile::create("tilemoe-board", Rendezvous::board_bytes(shape.rank_size), handle);
    info_.board = Address::offer(board_, handle);
  }

  // Tries every peer before it throws, so that all ranks learn which pairs do map.
  std::vector<Memory> map_windows(std::span<const RankInfo> node) {
    std::vector<Memory> windows;
    Outcome first_failure;
    info_.unmapped = {};
    info_.holds_leases = true;
    for (const RankInfo& peer : node) {
      try {
        const auto [window, leased] = peer.window.open_for(*group_);
        info_.holds_leases &= leased;
        windows.push_back(window);
      } catch (const Error& error) {
        info_.unmapped.add(peer.rank);
        if (first_failure.status != Status::kSuccess) continue;
        first_failure.status = error.status();
        first_failure.error.assign(concat("rank ", info_.rank, " cannot map the window of rank ",
                                          peer.rank, ": ", error.what(), ". ",
                                          explain_unmapped(*device_, info_, peer)));
      }
    }
    if (first_failure.status != Status::kSuccess)
      fail(first_failure.status, first_failure.error.view());
    return windows;
  }

  void map(std::span<const RankInfo> ranks) {
    group_->connect(map_windows(node_in(ranks)), config_.first_epoch);

    // GPU ranks may be out of reach of each other's files. They can do all but recover.
    std::shared_ptr<Rendezvous> rendezvous;
    if (node_size_ == std::ssize(ranks)) {
      Outcome::of([&] {
        const Memory board = ranks[0].board.open_file(Rendezvous::board_bytes(node_size_));
        rendezvous = std::make_shared<Rendezvous>(board, info_.rank, node_size_);
      });
    }
    membership_ = std::make_unique<Membership>(group_, config_.name, rendezvous);
  }

  bool splits_nodes(std::span<const RankInfo> ranks) {
    const int32_t size = mappable_node_size(ranks, node_size_);
    if (size == node_size_ || !std::ranges::all_of(ranks, &RankInfo::can_span)) return false;
    const auto failed = [](const RankInfo& info) { return info.unmapped != RankSet{}; };
    why_split_ = std::ranges::find_if(ranks, failed)->outcome.error.view();
    node_size_ = size;
    return true;
  }

  void offer_rail() {
    if (on_twin()) return;
    try {
      nccl_ = NcclApi::load(config_.device.platform);
    } catch (const Error& error) {
      fail(error.status(), error.what(), why_split_.empty() ? "" : ". They are nodes since ",
           why_split_);
    }
    if (info_.rank >= node_size_) return;
    device_->backend->on_device(device_->id.index, [&] { info_.rail_id = nccl_.new_id(); });
  }

  void connect_rail(std::span<const RankInfo> ranks) {
    if (loopback_) return group_->open_rail(loopback_->table(info_.rank), loopback_);
    if (table_ == nullptr) {
      group_->open_rail(std::make_unique<internode::NcclTransport>(
          nccl_, ranks[info_.rank % node_size_].rail_id, *device_,
          dynamic_cast<Graphs&>(*device_->backend), group_->shape()));
    } else if (table_->connect == nullptr || table_->connect(node_size_, table_->user) == 0) {
      group_->open_rail(*table_, nullptr);
    } else {
      fail(Status::kTimeout, "the transport of rank ", info_.rank, " could not connect");
    }
    group_->rail()->connect();
  }

  tilemoeGroupConfig config_;
  const tilemoeGroupOption* options_;
  std::shared_ptr<Loopback> loopback_;
  Step step_ = Step::kIntroduce;
  RankInfo info_;
  double timeout_s_ = 0;
  const Device* device_ = nullptr;
  const tilemoeTransport* table_ = nullptr;
  NcclApi nccl_{};
  int32_t node_size_ = 0;
  std::string why_split_;
  std::shared_ptr<Group> group_;
  Memory board_;
  std::unique_ptr<Membership> membership_;
};

}  // namespace

Membership::Membership(std::shared_ptr<Group> group, const char* name,
                       std::shared_ptr<Rendezvous> rendezvous)
    : group_(std::move(group)),
      name_(publish_group(group_, name == nullptr ? "" : name)),
      rendezvous_(std::move(rendezvous)) {}

Membership::~Membership() { withdraw_group(*group_, name_); }

GroupShape imagine_group(const tilemoeGroupConfig& config, const tilemoeGroupOption* options,
                         int32_t rank, int32_t rank_size, const Platform& platform) {
  check_rank(rank, rank_size);
  BlockLimits limits;
  limits.fit(platform.cores, platform.xcds(), 1);
  Settings settings = settings_of(config, options, rank_size);
  settings[kPlatform] = static_cast<int64_t>(platform.vendor);
  return shape_of(settings, rank, limits);
}

std::unique_ptr<Membership> join_group(const tilemoeGroupConfig& config,
                                       const tilemoeGroupOption* options, int32_t rank,
                                       int32_t rank_size, const AllGather& all_gather) {
  check_rank(rank, rank_size);
  Bootstrap bootstrap(config, options, rank, rank_size);
  std::vector<RankInfo> ranks(rank_size);
  while (!bootstrap.done()) {
    all_gather(&bootstrap.play(ranks), ranks.data(), sizeof(RankInfo));
    bootstrap.advance(ranks);
  }
  return bootstrap.finish(ranks);
}

std::vector<std::unique_ptr<Membership>> make_local_group(const tilemoeGroupConfig* configs,
                                                          const tilemoeGroupOption* options,
                                                          int32_t rank_size) {
  check_rank(0, rank_size);
  const auto loopback = std::make_shared<Loopback>(rank_size);
  std::vector<Bootstrap> bootstraps;
  bootstraps.reserve(rank_size);
  for (int32_t rank = 0; rank < rank_size; ++rank)
    bootstraps.emplace_back(configs[rank], options, rank, rank_size, loopback);

  std::vector<RankInfo> ranks(rank_size);
  while (!bootstraps[0].done()) {
    const std::vector<RankInfo> before = ranks;
    std::ranges::transform(bootstraps, ranks.begin(),
                           [&](Bootstrap& bootstrap) { return bootstrap.play(before); });
    for (Bootstrap& bootstrap : bootstraps) bootstrap.advance(ranks);
  }
  std::vector<std::unique_ptr<Membership>> members(rank_size);
  std::ranges::transform(bootstraps, members.begin(),
                         [&](Bootstrap& bootstrap) { return bootstrap.finish(ranks); });
  return members;
}

}  // namespace tilemoe
