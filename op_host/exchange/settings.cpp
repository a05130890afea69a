#include "op_host/exchange/settings.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string_view>

#include "tiling/dtype.h"
#include "tiling/error.h"
#include "tiling/exchange/internode/frames.h"
#include "tiling/exchange/low_latency_window.h"

namespace tilemoe {
namespace {

constexpr double kDefaultTimeoutS = 100;
constexpr int32_t kDefaultBlocks = 32;
// Unmeasured: the default of AMD's own MORI, whose blocks are as large as these.
constexpr int32_t kDefaultBlocksOnAmd = 80;
constexpr int64_t kMaxRowBytes = 1 << 24;
// Keeps the pieces of all rows countable in 32 bits.
constexpr int64_t kMaxBufferBytes = int64_t{1} << 38;

constexpr std::array<const char*, kSettingCount> kSettingNames{
    "rank_size",       "the platform", "max_tokens", "hidden",      "dtype",
    "max_topk",        "max_scales",   "blocks",     "first_epoch", "ll_max_tokens",
    "ll_combine_rows", "num_experts",  "node_size",  "frame_bytes"};
constexpr std::string_view kTransportOption = "transport";

int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) refuse(name, " is ", value, ", outside ", least, " to ", most);
  return value;
}

}  // namespace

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

Settings settings_of(const tilemoeGroupConfig& config, const tilemoeGroupOption* options,
                     int64_t rank_size) {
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
  for (; options != nullptr && options->name != nullptr; ++options) {
    const std::string_view name = options->name;
    if (name == kTransportOption) continue;
    const std::span names = std::span(kSettingNames).subspan(kExperts);
    const auto found = std::ranges::find(names, name);
    if (found == names.end())
      refuse("there is no option '", name, "'; there are ", join(names), " and ", kTransportOption);
    settings[kExperts + (found - names.begin())] =
        in_range(options->name, options->value.i, 0, INT64_MAX);
  }
  if (settings[kNodeSize] != 0 && rank_size % settings[kNodeSize] != 0)
    refuse("node_size is ", settings[kNodeSize], ", which does not divide ", rank_size, " ranks");
  return settings;
}

const tilemoeTransport* transport_of(const tilemoeGroupConfig& config,
                                     const tilemoeGroupOption* options) {
  const tilemoeTransport* table = nullptr;
  for (; options != nullptr && options->name != nullptr; ++options) {
    if (options->name == kTransportOption)
      table = static_cast<const tilemoeTransport*>(options->pointer);
  }
  if (table == nullptr) return nullptr;
  if (config.device.platform != TILEMOE_CPU)
    refuse("a transport was given, but GPUs use NCCL or RCCL between nodes");
  if (table->start == nullptr || table->poll == nullptr || table->abort == nullptr)
    refuse("a transport needs start, poll and abort, but one of them is null");
  return table;
}

GroupShape shape_of(const Settings& settings, int32_t rank, BlockLimits limits, int32_t node_size) {
  const auto setting = [&](Setting which) { return static_cast<int32_t>(settings[which]); };
  const bool on_amd = settings[kPlatform] == TILEMOE_ROCM;
  const int64_t blocks = settings[kBlocks] == 0
                             ? (on_amd ? kDefaultBlocksOnAmd : kDefaultBlocks)
                             : in_range("blocks", settings[kBlocks], 1, limits.resident);
  if (node_size == 0) node_size = setting(settings[kNodeSize] != 0 ? kNodeSize : kRankSize);
  GroupShape shape{
      .rank = rank,
      .rank_size = setting(kRankSize),
      .node_size = node_size,
      .max_tokens = setting(kMaxTokensSetting),
      .max_row_bytes = setting(kHidden) * itemsize(static_cast<DType>(setting(kDType))),
      .max_topk = setting(kTopK),
      .max_scales = setting(kScales),
      .blocks = static_cast<int32_t>(std::min<int64_t>(blocks, limits.usable)),
      .max_blocks = limits.resident,
      .usable_blocks = limits.usable,
      .ll_max_tokens = setting(kLlMaxTokens),
      .ll_combine_rows = setting(kLlCombineRows),
      .failed = {},
  };
  if (internode::spans_nodes(shape)) {
    shape.frame_bytes = settings[kFrameBytes] == 0
                            ? internode::default_frame_bytes(shape)
                            : in_range("frame_bytes", settings[kFrameBytes],
                                       internode::least_frame_bytes(shape), kMaxBufferBytes);
  }
  return shape;
}

void check_rank(int64_t rank, int64_t rank_size) {
  in_range("group: rank_size", rank_size, 1, kMaxRanks);
  in_range("group: rank", rank, 0, rank_size - 1);
}

void check_equal(const Settings& first, const Settings& other, int32_t rank) {
  // A default of ll_combine_rows may follow from num_experts, which is then the one to name.
  const size_t i = first[kExperts] != other[kExperts]
                       ? size_t{kExperts}
                       : std::ranges::mismatch(first, other).in1 - first.begin();
  if (i == kSettingCount) return;
  const auto text = [i](int64_t value) {
    return i == kDType ? concat(dtype_name(value)) : concat(value);
  };
  fail(Status::kMismatch, "group: ranks disagree on ", kSettingNames[i], ": rank 0 has ",
       text(first[i]), ", rank ", rank, " has ", text(other[i]));
}

void BlockLimits::fit(int32_t cores, int32_t xcds, int32_t ranks) {
  if (ranks > cores) refuse(ranks, " ranks share a device that has ", cores, " cores");
  // Another library's kernel, such as NCCL's, may hold a core of a GPU until its peers come. A full
  // grid would wait for that core, and those peers perhaps for the grid.
  const int32_t spare = cores >= 16 ? 2 : 0;
  // A grid's blocks go round the XCDs whether or not those have room, so it is each XCD's cores
  // that the ranks divide.
  const auto share = [&](int32_t total) { return std::max(total / xcds / ranks * xcds, 1); };
  resident = std::min(resident, share(cores));
  usable = std::min(usable, share(cores - spare));
}

}  // namespace tilemoe
