// The C API: groups.
#include "tilemoe/group.h"

#include <string_view>
#include <utility>

#include "op_host/api/guard.h"
#include "op_host/exchange/faults.h"
#include "op_host/exchange/host_call.h"
#include "op_host/exchange/recovery.h"
#include "op_host/exchange/settings.h"

using namespace tilemoe;

namespace {

Group& rank_of(const tilemoeGroup* group) { return *required(group, "group")->member->group(); }

int64_t property_of(const Group& rank, std::string_view name) {
  if (name == "processes_on_device") return rank.placement().processes_on_device;
  if (name == "node_size") return rank.shape().node_size;
  if (name == "split") return rank.placement().split ? 1 : 0;
  if (name == "frame_bytes") return rank.shape().frame_bytes;
  if (name == "network_bytes") return rank.rail() == nullptr ? 0 : rank.rail()->bytes_sent();
  refuse("a group has no property '", name, "'");
}

}  // namespace

tilemoeStatus tilemoeGroupGetTimeout(const tilemoeGroupConfig* config, double* seconds) {
  return guard([&] { *required(seconds, "seconds") = timeout_of(*required(config, "config")); });
}

tilemoeStatus tilemoeGroupCreate(const tilemoeGroupConfig* config, int32_t rank, int32_t rank_size,
                                 tilemoeAllGather all_gather, void* user, tilemoeGroup** group) {
  return tilemoeGroupCreateV2(config, nullptr, rank, rank_size, all_gather, user, group);
}

tilemoeStatus tilemoeGroupCreateV2(const tilemoeGroupConfig* config,
                                   const tilemoeGroupOption* options, int32_t rank,
                                   int32_t rank_size, tilemoeAllGather all_gather, void* user,
                                   tilemoeGroup** group) {
  return guard([&] {
    *required(group, "group") = nullptr;
    required(all_gather, "all_gather");
    auto member = join_group(*required(config, "config"), options, rank, rank_size,
                             [&](const void* mine, void* all, size_t bytes) {
                               if (const int code = all_gather(mine, all, bytes, user); code != 0) {
                                 fail(Status::kRuntime, "group: the all-gather failed with ", code);
                               }
                             });
    *group = new tilemoeGroup{std::move(member)};
  });
}

tilemoeStatus tilemoeGroupCreateLocal(const tilemoeGroupConfig* configs, int32_t rank_size,
                                      tilemoeGroup** groups) {
  return tilemoeGroupCreateLocalV2(configs, nullptr, rank_size, groups);
}

tilemoeStatus tilemoeGroupCreateLocalV2(const tilemoeGroupConfig* configs,
                                        const tilemoeGroupOption* options, int32_t rank_size,
                                        tilemoeGroup** groups) {
  return guard([&] {
    required(groups, "groups");
    for (auto& member : make_local_group(required(configs, "configs"), options, rank_size)) {
      *groups++ = new tilemoeGroup{std::move(member)};
    }
  });
}

tilemoeStatus tilemoeGroupAbort(tilemoeGroup* group) {
  return guard([&] { rank_of(group).abort(); });
}

void tilemoeSetInterruptCheck(bool (*check)()) { HostCall::set_interrupt_check(check); }

tilemoeStatus tilemoeGroupRecover(tilemoeGroup* group, double wait_s, tilemoeGroup** fresh) {
  return guard([&] {
    *required(fresh, "fresh") = nullptr;
    *fresh = new tilemoeGroup{recover_group(*required(group, "group")->member, wait_s)};
  });
}

tilemoeStatus tilemoeGroupSaveTrace(tilemoeGroup* group) {
  return guard([&] { rank_of(group).save_trace(); });
}

void tilemoeGroupWithdraw(tilemoeGroup* group) {
  if (group != nullptr) withdraw_group(*group->member->group(), group->member->name());
}

void tilemoeGroupDestroy(tilemoeGroup* group) { delete group; }

tilemoeStatus tilemoeGroupGetInfo(const tilemoeGroup* group, tilemoeGroupInfo* info) {
  return guard([&] {
    const Group& rank = rank_of(group);
    *required(info, "info") = {
        .name = group->member->name().c_str(),
        .rank = rank.shape().rank,
        .rank_size = rank.shape().rank_size,
        .max_tokens = rank.shape().max_tokens,
        .max_row_bytes = rank.shape().max_row_bytes,
        .max_topk = rank.shape().max_topk,
        .max_scales = rank.shape().max_scales,
        .blocks = rank.shape().blocks,
        .max_blocks = rank.shape().max_blocks,
        .window_bytes = static_cast<uint64_t>(rank.window_bytes()),
        .timeout_s = rank.timeout_s(),
        .ll_max_tokens = rank.shape().ll_max_tokens,
        .ll_combine_rows = rank.shape().ll_combine_rows,
        .failed = {},
    };
    for (int32_t peer = 0; peer < info->rank_size; ++peer)
      info->failed[peer] = rank.shape().failed.contains(peer);
  });
}

tilemoeStatus tilemoeGroupGetProperty(const tilemoeGroup* group, const char* name, int64_t* value) {
  return guard(
      [&] { *required(value, "value") = property_of(rank_of(group), required(name, "name")); });
}

tilemoeStatus tilemoeGroupGetBuffer(const tilemoeGroup* group, const char* name, void** data,
                                    uint64_t* bytes) {
  return guard([&] {
    const std::span<std::byte> buffer = rank_of(group).buffer(required(name, "name"));
    *required(data, "data") = buffer.data();
    *required(bytes, "bytes") = buffer.size();
  });
}

tilemoeStatus tilemoeGroupCheck(tilemoeGroup* group) {
  return guard([&] { rank_of(group).check(); });
}

tilemoeStatus tilemoeRaiseFault(const tilemoeFault* fault) {
  return guard([&] { throw FaultError(from_c(*required(fault, "fault"))); });
}

tilemoeStatus tilemoeGroupGetStatus(const tilemoeGroup* group, tilemoeGroupStatus* status) {
  return guard([&] { *required(status, "status") = rank_of(group).status(); });
}
