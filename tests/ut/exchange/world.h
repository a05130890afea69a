// All the ranks of a group, in this process.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "tests/ut/support/call.h"

namespace tilemoe::test {

using Calls = std::vector<Call>;  // One for each rank.

class World {
 public:
  // The config's device is filled in, and its timeout unless it has one.
  World(int ranks, tilemoeGroupConfig config, const tilemoeGroupOption* options = nullptr);

  int ranks() const { return static_cast<int>(groups_.size()); }
  tilemoeGroup* operator[](int rank) const { return groups_[rank].get(); }
  tilemoeGroupInfo info() const;
  tilemoeGroupStatus status(int rank) const;
  Tensor buffer(int rank, const char* name, int32_t dtype, const Shape& shape) const;

  void launch(int rank, const Call& call) const { call.launch(streams_[rank].get()); }
  void wait(int rank) const;
  void check(int rank) const { test::check(tilemoeGroupCheck((*this)[rank])); }

  // Moves the rank to a fresh group, and returns the old one.
  std::shared_ptr<tilemoeGroup> recover(int rank);

  // Runs `work(rank)` for all ranks at once, a thread each. On a GPU it must not free memory, which
  // would wait for the ranks that are waiting for it.
  void each(const std::function<void(int)>& work) const;

  // Both run the calls to their end. In lockstep, one kernel runs at a time.
  void run(const Calls& calls) const;
  void run_in_lockstep(const Calls& calls) const;

  Calls calls(const std::function<Call(int)>& make) const;

 private:
  std::vector<std::shared_ptr<tilemoeGroup>> groups_;
  std::vector<std::shared_ptr<void>> streams_;
};

void sleep_ms(double milliseconds);

// Under a sanitizer, long loops are shortened by this factor.
int slowness();

}  // namespace tilemoe::test
