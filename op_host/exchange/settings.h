// A group's config, checked and with its defaults filled in.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "tilemoe/group.h"
#include "tiling/exchange/window.h"

namespace tilemoe {

inline constexpr double kMaxTimeoutS = 1e9;

// What must be equal on all ranks.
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
  kExperts,
  kNodeSize,
  kFrameBytes,
  kSettingCount
};

using Settings = std::array<int64_t, kSettingCount>;

Settings settings_of(const tilemoeGroupConfig& config, const tilemoeGroupOption* options,
                     int64_t rank_size);

// The option "transport", or null. It is the one that is not compared.
const tilemoeTransport* transport_of(const tilemoeGroupConfig& config,
                                     const tilemoeGroupOption* options);

double timeout_of(const tilemoeGroupConfig& config);

void check_rank(int64_t rank, int64_t rank_size);

// Throws kMismatch, naming the first setting in which a rank's differ from rank 0's.
void check_equal(const Settings& first, const Settings& other, int32_t rank);

// Blocks that wait for each other must all be resident, so ranks on one device divide its cores.
struct BlockLimits {
  int32_t resident = kMaxExchangeBlocks;
  int32_t usable = kMaxExchangeBlocks;

  // Lowers both limits to what one device allows when `ranks` ranks share it.
  void fit(int32_t cores, int32_t xcds, int32_t ranks);
};

// A `node_size` of 0 is the settings' own, or else all ranks.
GroupShape shape_of(const Settings& settings, int32_t rank, BlockLimits limits,
                    int32_t node_size = 0);

}  // namespace tilemoe
