// How ranks find each other and become a group.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "op_host/exchange/group.h"
#include "op_host/exchange/rendezvous.h"
#include "tilemoe/group.h"

namespace tilemoe {

// A connected rank, published under its name for as long as this lives.
class Membership {
 public:
  Membership(std::shared_ptr<Group> group, const char* name,
             std::shared_ptr<Rendezvous> rendezvous);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  const std::shared_ptr<Group>& group() const { return group_; }
  const std::string& name() const { return name_; }
  const std::shared_ptr<Rendezvous>& rendezvous() const { return rendezvous_; }  // May be null.

 private:
  std::shared_ptr<Group> group_;
  std::string name_;
  std::shared_ptr<Rendezvous> rendezvous_;
};

// What tiling would know of a group whose ranks each had a device with so many cores.
GroupShape imagine_group(const tilemoeGroupConfig& config, const tilemoeGroupOption* options,
                         int32_t rank, int32_t rank_size, const Platform& platform);

using AllGather = std::function<void(const void* mine, void* all, size_t bytes)>;

// Collective. A failure on one rank is thrown on all.
std::unique_ptr<Membership> join_group(const tilemoeGroupConfig& config,
                                       const tilemoeGroupOption* options, int32_t rank,
                                       int32_t rank_size, const AllGather& all_gather);

std::vector<std::unique_ptr<Membership>> make_local_group(const tilemoeGroupConfig* configs,
                                                          const tilemoeGroupOption* options,
                                                          int32_t rank_size);

}  // namespace tilemoe
