// Three rounds, each a step on every rank followed by an all-gather: agree on the settings,
// allocate the windows, map them. A step's failure travels in its round's message, so that no rank
// is left waiting in the next round.
#include "op_host/exchange/bootstrap.h"

#include <algorithm>
#include <string>
#include <utility>

#include "op_host/exchange/rank_info.h"
#include "tiling/error.h"
#include "tiling/runtime/shared_file.h"

namespace tilemoe {
namespace {

// One rank on its way into a group.
class Bootstrap {
 public:
  static constexpr int kRounds = 3;

  Bootstrap(const tilemoeGroupConfig& config, const tilemoeGroupOption* options, int32_t rank,
            int32_t rank_size)
      : config_(config), options_(options) {
    info_.rank = rank;
    info_.settings[kRankSize] = rank_size;
  }

  // Does this rank's step of a round. `ranks` is what the previous round's all-gather returned.
  const RankInfo& play(int round, std::span<const RankInfo> ranks) {
    info_.outcome = Outcome::of([&] {
      if (round == 0) introduce();
      if (round == 1) allocate(ranks);
      if (round == 2) connect(ranks);
    });
    return info_;
  }

  std::unique_ptr<Membership> finish(std::span<const RankInfo> ranks) {
    if (!std::ranges::all_of(ranks, &RankInfo::holds_leases)) group_->pin_window();
    return std::move(membership_);
  }

 private:
  void introduce() {
    info_.settings = settings_of(config_, options_, info_.settings[kRankSize]);
    timeout_s_ = timeout_of(config_);

    device_ = &open_device(config_.device);
    info_.environment = Environment::of_this_process();
    info_.process = process_token();
    info_.bus_id.assign(device_->info.bus_id);
    info_.cores = device_->info.platform.cores;
    info_.xcds = device_->info.platform.xcds();
  }

  void allocate(std::span<const RankInfo> ranks) {
    GroupShape shape = shape_of(info_.settings, info_.rank, block_limits(ranks));
    shape.one_device = are_streams_of_one_device(ranks);
    group_ = std::make_shared<Group>(*device_, shape, placement_of(info_, ranks), timeout_s_);
    info_.window = Address::offer(*group_);
    if (info_.rank != 0) return;
    WindowHandle handle{};
    board_ = SharedFile::create("tilemoe-board", Rendezvous::board_bytes(shape.rank_size), handle);
    info_.board = Address::offer(board_, handle);
  }

  Memory map_window(const RankInfo& peer) {
    try {
      const auto [window, leased] = peer.window.open_for(*group_);
      info_.holds_leases &= leased;
      return window;
    } catch (const Error& error) {
      fail(error.status(), "rank ", info_.rank, " cannot map the window of rank ", peer.rank, ": ",
           error.what(), ". ", explain_unmapped(*device_, info_, peer));
    }
  }

  void connect(std::span<const RankInfo> ranks) {
    std::vector<Memory> windows;
    for (const RankInfo& peer : ranks) windows.push_back(map_window(peer));
    group_->connect(std::move(windows), config_.first_epoch);

    // GPU ranks may be out of reach of each other's files. They can do all but recover.
    std::shared_ptr<Rendezvous> rendezvous;
    const int32_t size = group_->shape().rank_size;
    Outcome::of([&] {
      const Memory board = ranks[0].board.open_file(Rendezvous::board_bytes(size));
      rendezvous = std::make_shared<Rendezvous>(board, info_.rank, size);
    });
    membership_ = std::make_unique<Membership>(group_, config_.name, rendezvous);
  }

  tilemoeGroupConfig config_;
  const tilemoeGroupOption* options_;
  RankInfo info_;
  double timeout_s_ = 0;
  const Device* device_ = nullptr;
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

GroupShape imagine_group(const tilemoeGroupConfig& config, int32_t rank, int32_t rank_size,
                         const Platform& platform) {
  check_rank(rank, rank_size);
  BlockLimits limits;
  limits.fit(platform.cores, platform.xcds(), 1);
  Settings settings = settings_of(config, nullptr, rank_size);
  settings[kPlatform] = static_cast<int64_t>(platform.vendor);
  return shape_of(settings, rank, limits);
}

std::unique_ptr<Membership> join_group(const tilemoeGroupConfig& config,
                                       const tilemoeGroupOption* options, int32_t rank,
                                       int32_t rank_size, const AllGather& all_gather) {
  check_rank(rank, rank_size);
  Bootstrap bootstrap(config, options, rank, rank_size);
  std::vector<RankInfo> ranks(rank_size);
  for (int round = 0; round < Bootstrap::kRounds; ++round) {
    all_gather(&bootstrap.play(round, ranks), ranks.data(), sizeof(RankInfo));
    check_ranks(ranks);
  }
  return bootstrap.finish(ranks);
}

std::vector<std::unique_ptr<Membership>> make_local_group(const tilemoeGroupConfig* configs,
                                                          const tilemoeGroupOption* options,
                                                          int32_t rank_size) {
  check_rank(0, rank_size);
  std::vector<Bootstrap> bootstraps;
  bootstraps.reserve(rank_size);
  for (int32_t rank = 0; rank < rank_size; ++rank)
    bootstraps.emplace_back(configs[rank], options, rank, rank_size);

  std::vector<RankInfo> ranks(rank_size);
  for (int round = 0; round < Bootstrap::kRounds; ++round) {
    const std::vector<RankInfo> before = ranks;
    std::ranges::transform(bootstraps, ranks.begin(),
                           [&](Bootstrap& bootstrap) { return bootstrap.play(round, before); });
    check_ranks(ranks);
  }
  std::vector<std::unique_ptr<Membership>> members(rank_size);
  std::ranges::transform(bootstraps, members.begin(),
                         [&](Bootstrap& bootstrap) { return bootstrap.finish(ranks); });
  return members;
}

}  // namespace tilemoe
