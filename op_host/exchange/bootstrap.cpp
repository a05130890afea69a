// Three rounds, each a step on every rank followed by an all-gather: agree on the settings,
// allocate the windows, map them. A step's failure travels in its round's message, so that no rank
// is left waiting in the next round.
#include "op_host/exchange/bootstrap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <string>
#include <utility>

#include "op_host/exchange/message.h"
#include "tiling/dtype.h"
#include "tiling/error.h"
#include "tiling/runtime/shared_file.h"

namespace tilemoe {
namespace {

constexpr double kDefaultTimeoutS = 100;
constexpr int32_t kDefaultBlocks = 32;
constexpr int64_t kMaxRowBytes = 1 << 24;
// Keeps the pieces of all rows countable in 32 bits.
constexpr int64_t kMaxBufferBytes = int64_t{1} << 38;

enum Setting {
  kRankSize,
  kPlatform,
  kMaxTokensSetting,
  kHidden,
  kDType,
  kTopK,
  kScales,
  kBlocks,
  kFirstEpoch,
  kLlMaxTokens,
  kLlCombineRows,
  kSettingCount
};

using Settings = std::array<int64_t, kSettingCount>;

constexpr std::array<const char*, kSettingCount> kSettingNames{
    "rank_size",  "the platform", "max_tokens",  "hidden",        "dtype",          "max_topk",
    "max_scales", "blocks",       "first_epoch", "ll_max_tokens", "ll_combine_rows"};

// What a rank tells the others. Each round adds to it.
struct RankInfo {
  Outcome outcome;
  int32_t rank = 0;
  Settings settings{};
  Text<64> node;
  Text<32> bus_id;
  int32_t cores = 0;
  Address window;
  Address board;  // Rank 0's.
};

std::string node_token() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return boot_id;
}

int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) refuse(name, " is ", value, ", outside ", least, " to ", most);
  return value;
}

double timeout_of(const tilemoeGroupConfig& config) {
  const auto valid = [](double seconds) { return seconds > 0 && seconds <= kMaxTimeoutS; };
  if (config.timeout_s != 0) {
    if (!valid(config.timeout_s))
      refuse("timeout_s is ", config.timeout_s, ", but must be a positive number of seconds");
    return config.timeout_s;
  }
  const char* setting = std::getenv("TILEMOE_TIMEOUT_S");
  if (setting == nullptr) return kDefaultTimeoutS;
  char* end = nullptr;
  const double seconds = std::strtod(setting, &end);
  if (*end != '\0' || !valid(seconds))
    refuse("TILEMOE_TIMEOUT_S is '", setting, "', but must be a positive number of seconds");
  return seconds;
}

Settings settings_of(const tilemoeGroupConfig& config, int64_t rank_size) {
  if (!is_dtype(config.dtype)) refuse("dtype is ", config.dtype, ", which is not a dtype");
  const int element = itemsize(static_cast<DType>(config.dtype));
  Settings settings{};
  settings[kRankSize] = rank_size;
  settings[kPlatform] = config.device.platform;
  settings[kDType] = config.dtype;
  settings[kMaxTokensSetting] = in_range("max_tokens", config.max_tokens, 1, kMaxTokens);
  settings[kHidden] = in_range("hidden", config.hidden, 1, kMaxRowBytes / element);
  settings[kTopK] =
      config.max_topk == 0 ? kMaxTopK : in_range("max_topk", config.max_topk, 1, kMaxTopK);
  settings[kScales] = config.max_scales == 0
                          ? ceil_div(config.hidden, 128)
                          : in_range("max_scales", config.max_scales, 1, config.hidden);
  settings[kBlocks] = config.blocks;
  settings[kFirstEpoch] = static_cast<int64_t>(config.first_epoch);
  if (const int64_t bytes = rank_size * config.max_tokens * config.hidden * element;
      bytes > kMaxBufferBytes) {
    refuse("rank_size × max_tokens rows are ", bytes, " bytes, more than ", kMaxBufferBytes);
  }
  settings[kLlMaxTokens] =
      in_range("ll_max_tokens", config.ll_max_tokens, 0, kMaxLowLatencyRows / rank_size);
  const int64_t most_rows =
      std::min<int64_t>(kMaxBufferBytes / (config.hidden * element), INT32_MAX);
  const int64_t rows = rank_size * config.ll_max_tokens;
  in_range("rank_size × ll_max_tokens", rows, 0, most_rows);
  settings[kLlCombineRows] =
      rows == 0 || config.ll_combine_rows == 0
          ? rows
          : in_range("ll_combine_rows", config.ll_combine_rows, 1, most_rows);
  return settings;
}

GroupShape shape_of(const Settings& settings, int32_t rank, int32_t max_blocks) {
  const auto setting = [&](Setting which) { return static_cast<int32_t>(settings[which]); };
  return {
      .rank = rank,
      .rank_size = setting(kRankSize),
      .node_size = setting(kRankSize),
      .max_tokens = setting(kMaxTokensSetting),
      .max_row_bytes = setting(kHidden) * itemsize(static_cast<DType>(setting(kDType))),
      .max_topk = setting(kTopK),
      .max_scales = setting(kScales),
      .blocks = settings[kBlocks] == 0
                    ? std::min(max_blocks, kDefaultBlocks)
                    : static_cast<int32_t>(in_range("blocks", settings[kBlocks], 1, max_blocks)),
      .max_blocks = max_blocks,
      .ll_max_tokens = setting(kLlMaxTokens),
      .ll_combine_rows = setting(kLlCombineRows),
      .failed = {},
  };
}

// One rank on its way into a group.
class Bootstrap {
 public:
  static constexpr int kRounds = 3;

  Bootstrap(const tilemoeGroupConfig& config, int32_t rank, int32_t rank_size) : config_(config) {
    info_.rank = rank;
    info_.settings[kRankSize] = rank_size;
  }

  // `ranks` are those of the round before.
  const RankInfo& play(int round, std::span<const RankInfo> ranks) {
    info_.outcome = Outcome::of([&] {
      if (round == 0) introduce();
      if (round == 1) allocate(ranks);
      if (round == 2) connect(ranks);
    });
    return info_;
  }

  std::unique_ptr<Membership> take_membership() { return std::move(membership_); }

 private:
  void introduce() {
    info_.settings = settings_of(config_, info_.settings[kRankSize]);
    timeout_s_ = timeout_of(config_);

    device_ = &open_device(config_.device);
    info_.node.assign(node_token());
    info_.bus_id.assign(device_->info.bus_id);
    info_.cores = device_->info.platform.cores;
  }

  // Blocks that wait for each other must all be resident, so ranks on one device divide its cores.
  static int32_t resident_blocks(std::span<const RankInfo> ranks) {
    int64_t blocks = kMaxExchangeBlocks;
    for (const RankInfo& info : ranks) {
      const std::string_view bus = info.bus_id.view();
      const int64_t sharing =
          bus.empty()
              ? 1
              : std::ranges::count(ranks, bus, [](const RankInfo& c) { return c.bus_id.view(); });
      if (sharing > info.cores)
        refuse(sharing, " ranks share a device that has ", info.cores, " cores");
      blocks = std::min(blocks, info.cores / sharing);
    }
    return static_cast<int32_t>(blocks);
  }

  void allocate(std::span<const RankInfo> ranks) {
    const GroupShape shape = shape_of(info_.settings, info_.rank, resident_blocks(ranks));
    group_ = std::make_shared<Group>(*device_, shape, timeout_s_);
    info_.window = Address::offer(*group_);
    if (info_.rank != 0) return;
    WindowHandle handle{};
    board_ = SharedFile::create("tilemoe-board", Rendezvous::board_bytes(shape.rank_size), handle);
    info_.board = Address::offer(board_, handle);
  }

  void connect(std::span<const RankInfo> ranks) {
    std::vector<Memory> windows;
    for (const RankInfo& peer : ranks) windows.push_back(peer.window.open_for(*group_));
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
  RankInfo info_;
  double timeout_s_ = 0;
  const Device* device_ = nullptr;
  std::shared_ptr<Group> group_;
  Memory board_;
  std::unique_ptr<Membership> membership_;
};

// Every rank sees the same ranks, and so throws the same error.
void check_ranks(std::span<const RankInfo> ranks) {
  for (int32_t rank = 0; const RankInfo& info : ranks) {
    info.outcome.check(rank);
    if (info.rank != rank) refuse("group: the all-gather put rank ", info.rank, " in place ", rank);
    ++rank;
  }
  for (const RankInfo& info : ranks) {
    for (size_t i = 0; i < kSettingCount; ++i) {
      const auto value = [i](const RankInfo& c) {
        return i == kDType ? concat(dtype_name(c.settings[i])) : concat(c.settings[i]);
      };
      if (info.settings[i] != ranks[0].settings[i]) {
        fail(Status::kMismatch, "group: ranks disagree on ", kSettingNames[i], ": rank 0 has ",
             value(ranks[0]), ", rank ", info.rank, " has ", value(info));
      }
    }
    if (info.node.view() != ranks[0].node.view()) {
      refuse("group: rank ", info.rank,
             " is on another node than rank 0, and a group serves one node");
    }
  }
}

void check_rank_size(int64_t rank_size) { in_range("group: rank_size", rank_size, 1, kMaxRanks); }

}  // namespace

Membership::Membership(std::shared_ptr<Group> group, const char* name,
                       std::shared_ptr<Rendezvous> rendezvous)
    : group_(std::move(group)),
      name_(publish_group(group_, name == nullptr ? "" : name)),
      rendezvous_(std::move(rendezvous)) {}

Membership::~Membership() { withdraw_group(*group_, name_); }

GroupShape imagine_group(const tilemoeGroupConfig& config, int32_t rank, int32_t rank_size,
                         int32_t cores) {
  check_rank_size(rank_size);
  in_range("group: rank", rank, 0, rank_size - 1);
  return shape_of(settings_of(config, rank_size), rank, std::min(cores, kMaxExchangeBlocks));
}

std::unique_ptr<Membership> join_group(const tilemoeGroupConfig& config, int32_t rank,
                                       int32_t rank_size, const AllGather& all_gather) {
  check_rank_size(rank_size);
  in_range("group: rank", rank, 0, rank_size - 1);
  Bootstrap bootstrap(config, rank, rank_size);
  std::vector<RankInfo> ranks(rank_size);
  for (int round = 0; round < Bootstrap::kRounds; ++round) {
    all_gather(&bootstrap.play(round, ranks), ranks.data(), sizeof(RankInfo));
    check_ranks(ranks);
  }
  return bootstrap.take_membership();
}

std::vector<std::unique_ptr<Membership>> make_local_group(const tilemoeGroupConfig* configs,
                                                          int32_t rank_size) {
  check_rank_size(rank_size);
  std::vector<Bootstrap> bootstraps;
  bootstraps.reserve(rank_size);
  for (int32_t rank = 0; rank < rank_size; ++rank)
    bootstraps.emplace_back(configs[rank], rank, rank_size);

  std::vector<RankInfo> ranks(rank_size);
  for (int round = 0; round < Bootstrap::kRounds; ++round) {
    const std::vector<RankInfo> before = ranks;
    std::ranges::transform(bootstraps, ranks.begin(),
                           [&](Bootstrap& bootstrap) { return bootstrap.play(round, before); });
    check_ranks(ranks);
  }
  std::vector<std::unique_ptr<Membership>> members(rank_size);
  std::ranges::transform(bootstraps, members.begin(), &Bootstrap::take_membership);
  return members;
}

}  // namespace tilemoe
