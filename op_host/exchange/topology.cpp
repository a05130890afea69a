#include "op_host/exchange/topology.h"

#include <algorithm>
#include <vector>

#include "tiling/error.h"

namespace tilemoe {
namespace {

bool on_one_node(const RankInfo& a, const RankInfo& b) {
  return a.environment.boot_id.view() == b.environment.boot_id.view() &&
         a.environment.node_digest == b.environment.node_digest;
}

std::string_view label_of(const RankInfo& info) {
  const Environment& where = info.environment;
  return where.node_name.view().empty() ? where.host_name.view() : where.node_name.view();
}

}  // namespace

int32_t node_size_of(std::span<const RankInfo> ranks) {
  std::vector<std::span<const RankInfo>> nodes;
  for (std::span<const RankInfo> rest = ranks; !rest.empty();
       rest = rest.subspan(nodes.back().size())) {
    const auto beside = [&](const RankInfo& info) { return on_one_node(info, rest[0]); };
    const auto earlier = std::ranges::find_if(ranks, beside);
    if (earlier->rank != rest[0].rank) {
      refuse("group: a node's ranks must be consecutive, but '", label_of(rest[0]), "' has ranks ",
             earlier->rank, " and ", rest[0].rank, ", and not rank ", rest[0].rank - 1);
    }
    nodes.emplace_back(rest.begin(), std::ranges::find_if_not(rest, beside));
  }

  const int64_t asked = ranks[0].settings[kNodeSize];
  for (const std::span<const RankInfo> node : nodes) {
    if (asked != 0 && std::ssize(node) % asked != 0) {
      refuse("group: node_size is ", asked, ", which does not divide the ", node.size(),
             " ranks of '", label_of(node[0]), "'");
    }
    if (asked == 0 && node.size() != nodes[0].size()) {
      refuse("group: nodes must be of equal size, but '", label_of(ranks[0]), "' has ",
             nodes[0].size(), " ranks and '", label_of(node[0]), "' has ", node.size());
    }
  }
  return static_cast<int32_t>(asked != 0 ? asked : std::ssize(nodes[0]));
}

int32_t mappable_node_size(std::span<const RankInfo> ranks, int32_t node_size) {
  const auto all_map_within = [&](int32_t size) {
    return std::ranges::all_of(ranks, [&](const RankInfo& info) {
      return std::ranges::none_of(
          ranks.subspan(info.rank - info.rank % size, size),
          [&](const RankInfo& peer) { return info.unmapped.contains(peer.rank); });
    });
  };
  int32_t size = node_size;
  while (size > 1 && (node_size % size != 0 || !all_map_within(size))) --size;
  return size;
}

}  // namespace tilemoe
