// Ranks that run freely, with no barrier on the host. ThreadSanitizer runs this suite.
#include <limits>

#include "tests/ut/exchange/scenario.h"

namespace tilemoe::test {
namespace {

using testing::Each;

// Small enough for ThreadSanitizer to follow every fiber.
tilemoeGroupConfig two_blocks(const Spec& spec) {
  tilemoeGroupConfig config = spec.config();
  if (!on_gpu()) config.blocks = 2;
  return config;
}

struct Trip {
  Scenario scenario;
  Calls sent;
  Calls returned;
};

// Every rank cycles through a few different round trips, and checks each as it ends.
// `pause(rank, round)` runs between a dispatch and the reading of its rows.
void run_freely(const World& world, Spec spec, int rounds,
                const std::function<void(int, int)>& pause) {
  std::vector<Trip> trips;
  for (int i = 0; i < 5; ++i) {
    spec.seed = i;
    const Scenario scenario(spec);
    const Form form = i < 3 ? Form::kViews : Form::kCopies;
    const Calls sent = scenario.dispatches(world, form);
    trips.push_back({scenario, sent, world.calls([&](int rank) {
                       return scenario.combine(world, rank, sent[rank], form, i % 2 == 0 ? 40 : 50);
                     })});
  }
  world.each([&](int rank) {
    for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
      const auto& [scenario, sent, returned] = trips[round % trips.size()];
      world.launch(rank, sent[rank]);
      world.wait(rank);
      pause(rank, round);
      scenario.expect_rows(world, rank, sent[rank]);
      if (round % 7 == 6) continue;  // Two dispatches in a row.

      // The buffer is spoiled as soon as combine returns: no peer may still be reading it.
      const Bytes rows = scenario.expert_rows(rank);
      returned[rank]["x"].write(rows);
      world.launch(rank, returned[rank]);
      world.wait(rank);
      returned[rank]["x"].write(Bytes(rows.size(), Tensor::kPoison));
      scenario.expect_sums(rank, returned[rank]);
    }
  });
}

TEST(Protocol, IdleReceiversRunAheadOfADelayedRank) {
  const Spec spec{.tokens = {3, 3, 3, 3}, .route = [](int, int, int) { return 0; }};
  run_freely(World(4, two_blocks(spec)), spec, std::max(1000 / slowness(), 7),
             [](int rank, int round) {
               if (rank == 0 && round % 10 == 0) sleep_ms(2);
             });
}

TEST(Protocol, AFastRankDoesNotOverwriteUnreadRows) {
  const Spec spec{.tokens = {1, 512}};
  run_freely(World(2, two_blocks(spec)), spec, slowness() > 1 ? 5 : 20,
             [](int rank, int /*round*/) {
               if (rank == 1) sleep_ms(20);
             });
}

TEST(Protocol, TheEpochWraps) {
  const Spec spec{.tokens = {4, 5}};
  for (const uint64_t limit :
       {uint64_t{std::numeric_limits<uint32_t>::max()}, std::numeric_limits<uint64_t>::max()}) {
    tilemoeGroupConfig config = two_blocks(spec);
    config.first_epoch = limit - 3;
    const World world(2, config);
    run_freely(world, spec, 5, [](int rank, int round) { sleep_ms(rank == round % 2 ? 2 : 0); });
    EXPECT_EQ(world.status(0).epoch, limit + 6);
  }
}

// Every wave of every block has rows to write, and the copy out reads them in the same launch.
TEST(Protocol, AReleaseCoversEveryWave) {
  const int tokens = on_gpu() ? 512 : 16;
  const Spec spec{.tokens = {tokens, tokens},
                  .topk = 2,
                  .hidden = 32,
                  .dtype = TILEMOE_FLOAT32,
                  .route = [](int, int, int k) { return 4 * k; }};
  const World world(2, two_blocks(spec));
  const Calls sent = Scenario(spec).dispatches(world, Form::kCopies);
  world.each([&](int rank) {
    for (int round = 0; round < 10000 / slowness(); ++round) {
      const std::vector<int32_t> stamps(static_cast<size_t>(tokens) * spec.hidden * 2, round);
      sent[rank]["x"].write(bytes_of(std::vector(stamps.size() / 2, round)));
      world.launch(rank, sent[rank]);
      world.wait(rank);
      ASSERT_TRUE(SameBytes(sent[rank]["recv_x"].read(), bytes_of(stamps))) << "round " << round;
    }
  });
}

// Only the parity of the mailboxes keeps these apart: no done flag holds a rank back.
TEST(Protocol, LettersOfSuccessiveCallsDoNotMix) {
  const World world(3, {.hidden = 1, .max_tokens = 1});
  const Calls calls = world.calls([&](int rank) {
    return Call("notify_dispatch", {{"send_data", Tensor(TILEMOE_INT32, {300})}},
                {{"group", world[rank]}});
  });
  const Calls sends = world.calls([&](int rank) { return calls[rank].with("phase", "send"); });
  const Calls receives =
      world.calls([&](int rank) { return calls[rank].with("phase", "receive"); });
  world.each([&](int rank) {
    for (int round = 0; round < std::max(300 / slowness(), 9); ++round) {
      calls[rank]["send_data"].write(bytes_of(std::vector(300, round)));
      world.launch(rank, sends[rank]);
      if (rank == round % 3) sleep_ms(1);
      world.launch(rank, receives[rank]);
      world.wait(rank);
      ASSERT_THAT(calls[rank]["recv_data"].numbers(), Each(round));
    }
  });
}

// A staged pull has two barriers over all blocks in one launch. With one token, one block has all
// the work and reaches each late; on the twin a seeded schedule also holds blocks back.
TEST(Protocol, TwoGridBarriersInOneLaunchWithOneBlockLate) {
  const Scenario scenario(
      {.tokens = {1, 0}, .hidden = 4096, .route = [](int, int, int k) { return 4 * k; }});
  const World world(2, two_blocks(scenario.spec()));
  for (int round = 0; round < std::max(40 / slowness(), 2); ++round)
    scenario.round_trip(world, Form::kCopies);
}

TEST(Protocol, SendAndReceiveLaunchApart) {
  const Scenario scenario({.tokens = {6, 9}});
  const World world(2, two_blocks(scenario.spec()));
  const auto in_halves = [&](const Calls& calls) {
    for (const char* phase : {"send", "receive"}) {
      const Calls halves = world.calls([&](int rank) { return calls[rank].with("phase", phase); });
      world.each([&](int rank) {
        world.launch(rank, halves[rank]);
        world.wait(rank);
      });
    }
  };
  const Calls sent = scenario.dispatches(world, Form::kCopies);
  in_halves(sent);
  for (const int key : {40, 50}) {
    const Calls returned = world.calls(
        [&](int rank) { return scenario.combine(world, rank, sent[rank], Form::kCopies, key); });
    in_halves(returned);
    for (int rank = 0; rank < 2; ++rank) {
      scenario.expect_rows(world, rank, sent[rank]);
      scenario.expect_sums(rank, returned[rank]);
    }
  }
}

}  // namespace
}  // namespace tilemoe::test
