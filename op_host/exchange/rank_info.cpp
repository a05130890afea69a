#include "op_host/exchange/rank_info.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

namespace tilemoe {
namespace {

struct stat status_of(const char* path) {
  struct stat status{};
  stat(path, &status);
  return status;
}

bool share_a_gpu(const RankInfo& a, const RankInfo& b) {
  return a.rank == b.rank || (!a.bus_id.view().empty() && a.bus_id.view() == b.bus_id.view() &&
                              a.environment.boot_id.view() == b.environment.boot_id.view());
}

std::string obstacle(const Device& device, const RankInfo& own, const RankInfo& peer) {
  const Environment& here = own.environment;
  const Environment& there = peer.environment;
  if (here.pid_namespace != there.pid_namespace)
    return "Their PID namespaces differ: start the containers with --pid=host";
  if (here.shm_device != there.shm_device)
    return "They do not share /dev/shm: start the containers with --ipc=host";
  if (here.user != there.user) return "Their users differ: start them as one user";
  if (!share_a_gpu(own, peer) && !peer.bus_id.view().empty()) {
    const std::optional<int> other = device.backend->device_at(std::string(peer.bus_id.view()));
    if (!other) return "This rank cannot see that rank's GPU: make all GPUs visible to every rank";
    if (!device.backend->link_to(device.id.index, *other).access)
      return "Their GPUs have no peer access: choose GPUs that `tilemoe info` shows with it";
  }
  if (here.host_name.view() != there.host_name.view())
    return "Their host names differ: start them in one container";
  return "Check that the peer is still running";
}

}  // namespace

Environment Environment::of_this_process() {
  Environment found{.pid_namespace = status_of("/proc/self/ns/pid").st_ino,
                    .shm_device = status_of("/dev/shm").st_dev,
                    .user = geteuid()};
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  found.boot_id.assign(boot_id);
  gethostname(found.host_name.chars.data(), found.host_name.chars.size() - 1);
  if (boot_id.empty()) found.boot_id.assign(found.host_name.view());
  if (const char* name = std::getenv("TILEMOE_NODE")) {
    found.node_name.assign(name);
    found.node_digest = std::hash<std::string_view>{}(name);
  }
  return found;
}

void check_ranks(std::span<const RankInfo> ranks) {
  for (int32_t rank = 0; const RankInfo& info : ranks) {
    info.outcome.check(rank);
    if (info.rank != rank) refuse("group: the all-gather put rank ", info.rank, " in place ", rank);
    ++rank;
  }
  for (const RankInfo& info : ranks) check_equal(ranks[0].settings, info.settings, info.rank);
}

BlockLimits block_limits(std::span<const RankInfo> ranks) {
  BlockLimits limits;
  for (const RankInfo& info : ranks) {
    const auto shares = [&](const RankInfo& other) { return share_a_gpu(info, other); };
    limits.fit(info.cores, info.xcds, static_cast<int32_t>(std::ranges::count_if(ranks, shares)));
  }
  return limits;
}

Placement placement_of(const RankInfo& own, std::span<const RankInfo> node) {
  std::set<uint64_t> on_device;
  for (const RankInfo& other : node) {
    if (share_a_gpu(own, other)) on_device.insert(other.process);
  }
  return {
      .one_process = std::ranges::count(node, own.process, &RankInfo::process) == std::ssize(node),
      .processes_on_device = static_cast<int32_t>(on_device.size())};
}

bool are_streams_of_one_device(std::span<const RankInfo> ranks) {
  return std::ranges::all_of(ranks, [&](const RankInfo& info) {
    return info.process == ranks[0].process && info.bus_id.view() == ranks[0].bus_id.view();
  });
}

std::string explain_unmapped(const Device& device, const RankInfo& own, const RankInfo& peer) {
  return obstacle(device, own, peer) +
         ". Or give the group a transport, so that they become nodes as if TILEMOE_NODE told them "
         "apart";
}

}  // namespace tilemoe
