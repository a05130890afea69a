#include "tests/ut/exchange/world.h"

#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

namespace tilemoe::test {
namespace {

// Streams that share a hardware queue would wait for each other. This must precede CUDA's start.
[[maybe_unused]] const int kQueuesSet =
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0) + setenv("GPU_MAX_HW_QUEUES", "16", 0);

// For tools that run one kernel at a time.
bool always_lockstep() { return std::getenv("TILEMOE_TEST_LOCKSTEP") != nullptr; }

}  // namespace

World::World(int ranks, tilemoeGroupConfig config, const tilemoeGroupOption* options) {
  config.device = device();
  if (config.timeout_s == 0) config.timeout_s = on_gpu() ? 5 : 60;
  const std::vector<tilemoeGroupConfig> configs(ranks, config);
  std::vector<tilemoeGroup*> groups(ranks);
  test::check(tilemoeGroupCreateLocalV2(configs.data(), options, ranks, groups.data()));
  for (tilemoeGroup* group : groups) {
    groups_.emplace_back(group, tilemoeGroupDestroy);
    tilemoeStream stream = nullptr;
    test::check(tilemoeStreamCreate(device(), &stream));
    streams_.emplace_back(stream, [](void* owned) { tilemoeStreamDestroy(device(), owned); });
  }
}

tilemoeGroupInfo World::info() const {
  tilemoeGroupInfo info{};
  test::check(tilemoeGroupGetInfo((*this)[0], &info));
  return info;
}

tilemoeGroupStatus World::status(int rank) const {
  tilemoeGroupStatus status{};
  test::check(tilemoeGroupGetStatus((*this)[rank], &status));
  return status;
}

Tensor World::buffer(int rank, const char* name, int32_t dtype, const Shape& shape) const {
  void* data = nullptr;
  uint64_t bytes = 0;
  test::check(tilemoeGroupGetBuffer((*this)[rank], name, &data, &bytes));
  Tensor view = Tensor::view(data, dtype, shape);
  EXPECT_LE(shape[0] * view.row_bytes(), static_cast<int64_t>(bytes)) << name;
  return view;
}

void World::wait(int rank) const {
  test::check(tilemoeStreamSynchronize(device(), streams_[rank].get()));
}

std::shared_ptr<tilemoeGroup> World::recover(int rank) {
  tilemoeGroup* fresh = nullptr;
  test::check(tilemoeGroupRecover((*this)[rank], 0, &fresh));
  return std::exchange(groups_[rank], {fresh, tilemoeGroupDestroy});
}

void World::each(const std::function<void(int)>& work) const {
  std::vector<std::jthread> threads;
  threads.reserve(ranks());
  for (int rank = 0; rank < ranks(); ++rank) {
    threads.emplace_back([&work, rank] {
      try {
        work(rank);
      } catch (const Error& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

void World::run(const Calls& calls) const {
  if (always_lockstep()) return run_in_lockstep(calls);
  each([&](int rank) {
    launch(rank, calls[rank]);
    wait(rank);
  });
}

void World::run_in_lockstep(const Calls& calls) const {
  for (const char* phase : {"announce", "transfer", "finish"}) {
    for (int rank = 0; rank < ranks(); ++rank) {
      const Call step = calls[rank].with("phase", phase);
      // A fault of an earlier step stays in the group, for the test to find.
      if (status(rank).poisoned) continue;
      launch(rank, step);
      wait(rank);
    }
  }
}

Calls World::calls(const std::function<Call(int)>& make) const {
  Calls all;
  for (int rank = 0; rank < ranks(); ++rank) all.push_back(make(rank));
  return all;
}

void sleep_ms(double milliseconds) {
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(milliseconds));
}

int slowness() {
#if defined(__SANITIZE_THREAD__)
  return 500;
#elif defined(__SANITIZE_ADDRESS__)
  return 20;
#else
  return 1;
#endif
}

}  // namespace tilemoe::test
