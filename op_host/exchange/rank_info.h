// What a rank tells the others while they make a group, and what follows from all of it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "op_host/exchange/internode/nccl.h"
#include "op_host/exchange/message.h"
#include "op_host/exchange/settings.h"

namespace tilemoe {

// What decides whether two processes can map each other's memory.
struct Environment {
  Text<64> boot_id;
  Text<72> host_name;
  Text<72> node_name;        // TILEMOE_NODE,
  uint64_t node_digest = 0;  // and a hash of all of it.
  uint64_t pid_namespace = 0;
  uint64_t shm_device = 0;  // The device number of /dev/shm.
  uint32_t user = 0;

  static Environment of_this_process();
};

// A rank's message in the bootstrap's all-gathers. Each round fills in more fields.
struct RankInfo {
  Outcome outcome;
  int32_t rank = 0;
  Settings settings{};
  Environment environment;
  uint64_t process = 0;
  Text<32> bus_id;  // Empty on the twin.
  int32_t cores = 0;
  int32_t xcds = 1;
  Address window;
  Address board;  // The Rendezvous board, which only rank 0 offers.
  bool holds_leases = true;
  bool can_span = false;                   // Whether it has a way to other nodes.
  RankSet unmapped;                        // The ranks of its node whose windows it could not map.
  internode::NcclApi::UniqueId rail_id{};  // Offered by the ranks of node 0, on GPUs.
};

// Throws if a rank failed or the ranks disagree. All ranks see the same, so throw the same error.
void check_ranks(std::span<const RankInfo> ranks);

BlockLimits block_limits(std::span<const RankInfo> ranks);
Placement placement_of(const RankInfo& own, std::span<const RankInfo> node);
bool are_streams_of_one_device(std::span<const RankInfo> ranks);

// The likely reason that `own`, on `device`, could not map the peer's window, and what to set.
std::string explain_unmapped(const Device& device, const RankInfo& own, const RankInfo& peer);

}  // namespace tilemoe
