// Which ranks share a node. Every rank has the same RankInfos, and so finds the same.
#pragma once

#include <cstdint>
#include <span>

#include "op_host/exchange/rank_info.h"

namespace tilemoe {

// By the option "node_size", or else by where the ranks run. Throws unless each node's ranks are
// consecutive, and all nodes are of one size.
int32_t node_size_of(std::span<const RankInfo> ranks);

// The largest part of `node_size` within which all ranks have mapped each other's windows.
int32_t mappable_node_size(std::span<const RankInfo> ranks, int32_t node_size);

}  // namespace tilemoe
