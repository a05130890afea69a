// A group on the host: its options, its threads, aborts, and the lease on its window.
#include <atomic>
#include <chrono>
#include <thread>

#include "op_host/exchange/lease.h"
#include "op_host/exchange/rank_info.h"
#include "tests/ut/exchange/scenario.h"

namespace tilemoe::test {
namespace {

using testing::HasSubstr;

void await_waiting(const World& world, int rank) {
  while (world.status(rank).awaited_count == 0) sleep_ms(1);
}

TEST(GroupOptions, AnUnknownOneIsRefusedByName) {
  const tilemoeGroupConfig config{.device = device(), .hidden = 8, .max_tokens = 1};
  const tilemoeGroupOption options[]{{"num_experts", {.i = 8}}, {"experts", {.i = 8}}, {}};
  tilemoeGroup* group = nullptr;
  EXPECT_THAT([&] { check(tilemoeGroupCreateLocalV2(&config, options, 1, &group)); },
              IsRefused("there is no option 'experts'"));
}

TEST(GroupOptions, TheyAreCompared) {
  const tilemoeGroupConfig config{.hidden = 8, .max_tokens = 1};
  const auto with = [&](int64_t experts) {
    const tilemoeGroupOption options[]{{"num_experts", {.i = experts}}, {}};
    return settings_of(config, options, 2);
  };
  check_equal(with(8), with(8), 1);
  EXPECT_THAT([&] { check_equal(with(8), with(16), 1); },
              Fails(Status::kMismatch, "num_experts: rank 0 has 8, rank 1 has 16"));
}

TEST(BlockLimits, AFullGpuKeepsTwoCoresSpare) {
  for (const auto [ranks, resident, usable] : {std::array{1, 132, 130}, {4, 33, 32}, {8, 16, 16}}) {
    BlockLimits limits;
    limits.fit(132, 1, ranks);
    const tilemoeGroupConfig config{.hidden = 8, .max_tokens = 1, .blocks = resident};
    const GroupShape shape = shape_of(settings_of(config, nullptr, ranks), 0, limits);
    EXPECT_EQ(shape.max_blocks, resident);
    EXPECT_EQ(exchange_blocks(shape, 0), usable);
    EXPECT_EQ(exchange_blocks(shape, resident), usable);
  }
}

// 38 blocks would put 5 on some XCD, and 8 ranks then 40 on its 38 cores.
TEST(BlockLimits, RanksThatShareACardDivideEachXcd) {
  const Platform mi300x{.vendor = Vendor::kRocm, .arch = 0x942, .cores = 304, .wave = 64};
  for (const auto [ranks, resident, blocks] : {std::array{1, 304, 80}, {3, 96, 80}, {8, 32, 32}}) {
    BlockLimits limits;
    limits.fit(mi300x.cores, mi300x.xcds(), ranks);
    const tilemoeGroupConfig config{.device = {TILEMOE_ROCM, 0}, .hidden = 8, .max_tokens = 1};
    const GroupShape shape = shape_of(settings_of(config, nullptr, ranks), 0, limits);
    EXPECT_EQ(shape.max_blocks, resident);
    EXPECT_EQ(shape.blocks, blocks);
  }
}

TEST(RankInfo, AFailedMappingIsExplained) {
  const RankInfo own{.environment = Environment::of_this_process()};
  const auto explained = [&](auto change) {
    RankInfo peer = own;
    peer.rank = 1;
    change(peer.environment);
    return explain_unmapped(open_device(device()), own, peer);
  };
  EXPECT_THAT(explained([](Environment& e) { ++e.pid_namespace; }), HasSubstr("--pid=host"));
  EXPECT_THAT(explained([](Environment& e) { ++e.shm_device; }), HasSubstr("--ipc=host"));
  EXPECT_THAT(explained([](Environment& e) { ++e.user; }), HasSubstr("one user"));
  EXPECT_THAT(explained([](Environment&) {}), HasSubstr("TILEMOE_NODE"));
}

TEST(HostCall, AnAbortEndsAWaitAndTellsThePeers) {
  const Scenario scenario({.tokens = {3, 3}});
  const World world(2, scenario.spec().config());
  const Calls sent = scenario.dispatches(world);
  const auto start = std::chrono::steady_clock::now();
  world.each([&](int rank) {
    if (rank == 1) {
      await_waiting(world, 0);
      check(tilemoeGroupAbort(world[0]));
      return;
    }
    world.launch(0, sent[0]);
    world.wait(0);
  });
  EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(4));
  world.launch(1, sent[1]);
  world.wait(1);
  for (const int rank : {0, 1})
    EXPECT_THAT([&] { world.check(rank); }, Fails(Status::kTimeout, "rank 0 was interrupted"));
}

TEST(HostCall, AnInterruptCheckEndsAWaitOnTheTwin) {
  if (on_gpu()) GTEST_SKIP() << "a launch on a GPU does not wait";
  const Scenario scenario({.tokens = {3, 3}});
  const World world(2, scenario.spec().config());
  static int asked = 0;
  tilemoeSetInterruptCheck([] { return ++asked == 3; });
  EXPECT_THAT([&] { world.launch(0, scenario.dispatch(world, 0, Form::kViews)); },
              Fails(Status::kInterrupted, "dispatch: the wait was interrupted"));
  tilemoeSetInterruptCheck(nullptr);
  EXPECT_EQ(asked, 3);
  EXPECT_TRUE(world.status(0).poisoned);
}

// On the twin the first call still holds its thread. On a GPU only the device can tell.
TEST(HostCall, ASecondCallBesideTheFirstIsCaught) {
  const Scenario scenario({.tokens = {3, 3}});
  const World world(2, scenario.spec().config());
  const Calls sent = scenario.dispatches(world);
  const Call second = scenario.dispatch(world, 0, Form::kCopies);
  tilemoeStream other = nullptr;
  check(tilemoeStreamCreate(device(), &other));
  world.each([&](int rank) {
    if (rank == 1) {
      await_waiting(world, 0);
      if (on_gpu()) {
        second.launch(other);
        sleep_ms(100);
      } else {
        EXPECT_THAT([&] { second.launch(other); }, IsRefused("another thread is in a call"));
      }
    }
    world.launch(rank, sent[rank]);
    world.wait(rank);
  });
  check(tilemoeStreamSynchronize(device(), other));
  check(tilemoeStreamDestroy(device(), other));
  if (on_gpu()) {
    EXPECT_THAT([&] { world.check(0); }, Fails(Status::kMismatch, "rank 0 ran two calls at once"));
  } else {
    for (const int rank : {0, 1}) scenario.expect_rows(world, rank, sent[rank]);
  }
}

// A lock belongs to an open file, so one process can play both the owner and the peer.
class Leases : public testing::Test {
 protected:
  std::unique_ptr<Lease> offer(double wait_s) {
    const Memory window(&byte_, [freed = freed_](std::byte*) { *freed = true; });
    return std::make_unique<Lease>(window, wait_s, handle_);
  }

  Lease::Mapping map() {
    return Lease::take(handle_, [&] {
      return Memory(&byte_, [&](std::byte*) { EXPECT_FALSE(*freed_) << "freed while mapped"; });
    });
  }

  std::byte byte_{};
  WindowHandle handle_{};
  std::shared_ptr<std::atomic<bool>> freed_ = std::make_shared<std::atomic<bool>>();
};

TEST_F(Leases, TheOwnerWaitsForItsPeerToUnmap) {
  auto lease = offer(30);
  const std::jthread peer([mapping = map()]() mutable {
    sleep_ms(50);
    mapping.window.reset();
  });
  lease.reset();
  EXPECT_TRUE(*freed_);
}

TEST_F(Leases, AtTheDeadlineTheWindowIsParkedAndFreedLater) {
  auto lease = offer(0.01);
  Lease::Mapping mapping = map();
  ASSERT_TRUE(mapping.leased);
  lease.reset();
  Lease::free_parked();
  EXPECT_FALSE(*freed_);
  mapping.window.reset();
  Lease::free_parked();
  EXPECT_TRUE(*freed_);
}

TEST_F(Leases, APeerThatCannotReachOneSaysSoAndTheWindowStays) {
  EXPECT_FALSE(map().leased);
  auto lease = offer(30);
  lease->pin();
  lease.reset();
  Lease::free_parked();
  EXPECT_FALSE(*freed_);
}

}  // namespace
}  // namespace tilemoe::test
