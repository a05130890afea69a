// Late ranks, ranks that disagree, and data that only the device can see to be bad.
#include <barrier>
#include <chrono>
#include <thread>

#include "op_host/exchange/group.h"
#include "tests/ut/exchange/scenario.h"

namespace tilemoe::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr double kTimeoutS = 0.5;

tilemoeGroupConfig impatient(const Spec& spec) {
  tilemoeGroupConfig config = spec.config();
  config.timeout_s = kTimeoutS;
  return config;
}

// Not in lockstep, whatever the environment says: a launch would raise what an earlier step found.
void run_at_once(const World& world, const Calls& calls, int absent = -1) {
  world.each([&](int rank) {
    if (rank == absent) return;
    world.launch(rank, calls[rank]);
    world.wait(rank);
  });
}

void expect_all_fail(const World& world, Status status, const std::string& text) {
  for (int rank = 0; rank < world.ranks(); ++rank) {
    EXPECT_THAT([&] { world.check(rank); }, Fails(status, text)) << "rank " << rank;
  }
}

TEST(Faults, AMissingRankIsNamedInTime) {
  const Scenario scenario({.tokens = {3, 3, 3, 3}});
  const World world(4, impatient(scenario.spec()));
  const Calls sent = scenario.dispatches(world);
  const auto start = std::chrono::steady_clock::now();
  run_at_once(world, sent, 2);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  EXPECT_GT(taken.count(), kTimeoutS * 0.9);
  EXPECT_LT(taken.count(), kTimeoutS + 5);

  for (const int rank : {0, 1, 3}) {
    EXPECT_THAT([&] { world.check(rank); },
                Fails(Status::kTimeout, "timed out after 0.5 s waiting for rank 2"));
    EXPECT_THAT([&] { world.launch(rank, sent[rank]); }, Fails(Status::kTimeout, "dispatch: "));
    EXPECT_THAT(sent[rank]["recv_rows"].numbers(), ElementsAre(0));
    EXPECT_THAT(sent[rank]["recv_topk_ids"].numbers(), Each(-1));
  }
  // The late rank learns of it at once, and the device still works.
  world.launch(2, sent[2]);
  world.wait(2);
  expect_all_fail(world, Status::kTimeout, "waiting for rank 2");
  scenario.round_trip(World(4, scenario.spec().config()));
}

TEST(Faults, ARankThatStopsMidCallIsNamed) {
  for (const int key : {40, 50}) {
    const Scenario scenario({.tokens = {3, 3, 3}});
    const World world(3, impatient(scenario.spec()));
    const Calls sent = scenario.dispatches(world);
    world.run_in_lockstep(sent);
    Calls returned = world.calls(
        [&](int rank) { return scenario.combine(world, rank, sent[rank], Form::kCopies, key); });
    returned[1] = returned[1].with("phase", "announce");
    run_at_once(world, returned);
    for (const int rank : {0, 2}) {
      EXPECT_THAT([&] { world.check(rank); }, Fails(Status::kTimeout, "waiting for rank 1"));
      EXPECT_STREQ(world.status(rank).op, "combine");
    }
  }
}

TEST(Faults, ARankThatWakesAfterItsPeersGaveUpReturnsNoResult) {
  const Scenario scenario({.tokens = {3, 3}});
  const World world(2, impatient(scenario.spec()));
  const Calls sent = scenario.dispatches(world);
  world.run_in_lockstep(sent);
  const Call late = scenario.combine(world, 1, sent[1], Form::kViews);
  const Call receive = late.with("phase", "receive");
  run_at_once(world,
              {scenario.combine(world, 0, sent[0], Form::kViews), late.with("phase", "send")});
  // Every flag that rank 1 needs is up, but rank 0 is free to overwrite its buffer.
  world.launch(1, receive);
  world.wait(1);
  expect_all_fail(world, Status::kTimeout, "waiting for rank 1");
}

// Rank 2 dies when its done flags have reached rank 0 but not rank 1. Rank 0 goes on to its next
// call, and waits there for both.
TEST(Faults, ARankThatIsItselfHeldUpIsNotBlamed) {
  const Scenario scenario({.tokens = {1, 1, 1}});
  tilemoeGroupConfig config = scenario.spec().config();
  config.timeout_s = 2;
  const World world(3, config);
  const Calls sent = scenario.dispatches(world);
  for (const char* phase : {"announce", "transfer"}) {
    run_at_once(world, world.calls([&](int rank) { return sent[rank].with("phase", phase); }));
  }
  tilemoeGroupInfo info{};
  check(tilemoeGroupGetInfo(world[1], &info));
  const std::shared_ptr<Group> group = find_group(info.name);
  Epoch* flag = group->layout().done_flags.in(group->window()) + int64_t{2} * info.max_blocks;
  Tensor::view(flag, TILEMOE_INT64, {1}).write(bytes_of<int64_t>({-1}));

  const Calls finishes = world.calls([&](int rank) { return sent[rank].with("phase", "finish"); });
  world.each([&](int rank) {
    if (rank == 2) return;
    if (rank == 1) sleep_ms(300);
    world.launch(rank, finishes[rank]);
    if (rank == 0) world.launch(rank, sent[rank]);
    world.wait(rank);
  });
  for (const int rank : {0, 1})
    EXPECT_THAT([&] { world.check(rank); }, Fails(Status::kTimeout, "waiting for rank 2"));
  EXPECT_THAT(sent[1]["recv_topk_ids"].numbers(), Each(-1));
}

TEST(Faults, ALaterStepOnOtherTermsFails) {
  const Scenario scenario({.tokens = {3}});
  const World world(1, scenario.spec().config());
  const Calls sent = scenario.dispatches(world);
  world.run(sent);
  const Call push = scenario.combine(world, 0, sent[0], Form::kCopies, 50);
  run_at_once(world, {push.with("phase", "send")});
  run_at_once(world, {push.with("phase", "receive").with("blocks", 1)});
  expect_all_fail(world, Status::kMismatch, "disagree on blocks");
}

TEST(Faults, StatusTellsWhoIsAwaitedWhileTheKernelRuns) {
  const Scenario scenario({.tokens = {3, 3, 3}});
  const World world(3, scenario.spec().config());
  EXPECT_STREQ(world.status(0).op, "");
  scenario.round_trip(world);
  const Calls sent = scenario.dispatches(world);
  world.each([&](int rank) {
    if (rank == 1) {
      const auto awaits_only_this = [](const tilemoeGroupStatus& status) {
        return status.awaited_count == 1 && status.awaited[0] == 1;
      };
      tilemoeGroupStatus seen = world.status(0);
      for (int tries = 0; tries < 3000 && !awaits_only_this(seen); ++tries) {
        sleep_ms(1);
        seen = world.status(0);
      }
      EXPECT_TRUE(awaits_only_this(seen));
      EXPECT_STREQ(seen.op, "dispatch");
      EXPECT_EQ(seen.epoch, 2);
    }
    world.launch(rank, sent[rank]);
    world.wait(rank);
  });
  EXPECT_EQ(world.status(0).awaited_count, 0);
  scenario.expect_rows(world, 0, sent[0]);
}

TEST(Faults, RanksThatDisagreeAllFailNamingTheField) {
  const Spec usual{.tokens = {2, 2, 2}, .hidden = 16};
  const std::vector<std::pair<std::function<void(Spec&)>, const char*>> cases{
      {[](Spec& spec) { spec.hidden = 8; }, "disagree on hidden"},
      {[](Spec& spec) { spec.dtype = TILEMOE_FLOAT16; }, "disagree on dtype"},
      {[](Spec& spec) { spec.experts = 9; }, "disagree on num_experts"},
      {[](Spec& spec) { spec.topk = 1; }, "disagree on top-k"},
      {[](Spec& spec) { spec.id_type = TILEMOE_INT64; }, "disagree on the dtype of topk_ids"},
      {[](Spec& spec) { spec.scales = 1; }, "disagree on scales a row"},
  };
  for (const auto& [change, text] : cases) {
    const World world(3, usual.config());
    Spec odd = usual;
    change(odd);
    run_at_once(world, world.calls([&](int rank) {
      return Scenario(rank == 1 ? odd : usual).dispatch(world, rank, Form::kViews);
    }));
    expect_all_fail(world, Status::kMismatch, text);
  }

  const World world(3, usual.config());
  Calls calls = Scenario(usual).dispatches(world);
  calls[2] =
      Call("notify_dispatch", {{"send_data", Tensor(TILEMOE_INT32, {3})}}, {{"group", world[2]}});
  run_at_once(world, calls);
  expect_all_fail(world, Status::kMismatch, "disagree on the op");
}

TEST(Faults, CombinesThatDoNotBelongTogetherFail) {
  const Spec spec{.tokens = {4, 4}, .route = [](int, int, int k) { return 4 * k; }};
  const Scenario scenario(spec);
  const auto expect_failure = [&](const std::function<Call(const World&, const Call&)>& odd_one,
                                  const char* text) {
    const World world(2, spec.config());
    const Calls sent = scenario.dispatches(world);
    world.run(sent);
    run_at_once(world,
                {scenario.combine(world, 0, sent[0], Form::kCopies), odd_one(world, sent[1])});
    expect_all_fail(world, Status::kMismatch, text);
  };
  const auto with_counts = [&](const std::vector<int32_t>& counts) {
    return [&, counts](const World& world, const Call& sent) {
      sent["rank_counts_out"].write(bytes_of(counts));
      return scenario.combine(world, 1, sent, Form::kCopies);
    };
  };
  expect_failure(
      [&](const World& world, const Call& sent) {
        return scenario.combine(world, 1, sent, Form::kCopies, 50);
      },
      "push");
  expect_failure(with_counts({4, 3, 4, 4}), "disagree on the handle");
  expect_failure(with_counts({4, 4, 4, 1 << 30}), "has 1073741824 rows for rank 1");
  expect_failure(
      [&](const World& world, const Call& sent) {
        return Call("combine",
                    {{"x", Tensor(spec.dtype, {7, spec.hidden})},
                     {"token_slots", sent["token_slots_out"]},
                     {"rank_counts", sent["rank_counts_out"]}},
                    {{"group", world[1]}});
      },
      "x has 7 rows on rank 1, but dispatch delivered 8");
}

TEST(Faults, TooManyTokensAreRefusedAndPeersDoNotHang) {
  const Scenario fitting({.tokens = {4, 4}});
  const World world(2, impatient(fitting.spec()));
  EXPECT_THAT([&] { Scenario({.tokens = {4, 5}}).dispatch(world, 1, Form::kViews); },
              IsRefused("dispatch: x has 5 tokens, but the group's max_tokens is 4"));
  // Nothing was launched, so the rank may call again; if it does not, its peers time out.
  const Calls sent = fitting.dispatches(world);
  world.run_in_lockstep(sent);
  fitting.expect_rows(world, 1, sent[1]);
  run_at_once(world, sent, 1);
  EXPECT_THAT([&] { world.check(0); }, Fails(Status::kTimeout, "waiting for rank 1"));
}

TEST(Faults, AnIdOutOfRangeIsDroppedAndRaisedOnce) {
  for (const int bad : {8, -2, 1 << 30}) {
    const Scenario scenario({.tokens = {3, 3}, .route = [bad](int rank, int token, int k) {
                               return rank == 1 && token == 2 && k == 0 ? bad : token + k;
                             }});
    const World world(2, scenario.spec().config());
    const Calls sent = scenario.dispatches(world);
    run_at_once(world, sent);
    for (int rank = 0; rank < 2; ++rank) scenario.expect_rows(world, rank, sent[rank]);
    world.check(0);
    EXPECT_THAT([&] { world.launch(1, sent[1]); },
                Fails(Status::kInvalidData, concat("token 2 of rank 1 has expert id ", bad)));
    Scenario({.tokens = {3, 3}}).round_trip(world);
  }
}

TEST(Faults, ASlotOutsideTheHandleWritesNothing) {
  const Scenario scenario({.tokens = {2, 2}, .topk = 1, .route = [](int, int, int) { return 0; }});
  const World world(2, scenario.spec().config());
  const Calls sent = scenario.dispatches(world);
  world.run(sent);
  sent[1]["token_slots_out"].write(bytes_of<int32_t>({0, 1 << 30, 7, 0}));
  const Calls returned = world.calls(
      [&](int rank) { return scenario.combine(world, rank, sent[rank], Form::kCopies); });
  run_at_once(world, returned);
  EXPECT_THAT([&] { world.check(1); },
              Fails(Status::kInvalidData, "which rank_counts does not hold"));
  EXPECT_THAT(returned[1]["y"].numbers(), Each(0));
  scenario.expect_sums(0, returned[0]);
}

TEST(Faults, TooSmallACapacityKeepsTheFirstRowsAndRaises) {
  const Scenario scenario({.tokens = {4, 4}, .route = [](int, int, int) { return 0; }});
  const World world(2, scenario.spec().config());
  const Calls sent = world.calls([&](int rank) {
    return scenario.dispatch(world, rank, Form::kCopies, 30, {}, {{"capacity", 5}});
  });
  run_at_once(world, sent);
  scenario.expect_rows(world, 0, sent[0]);
  EXPECT_THAT([&] { world.check(0); },
              Fails(Status::kInvalidData, "rank 0 received 8 rows, but capacity is 5"));
}

TEST(Faults, StepsOutOfOrderAreRefused) {
  const Scenario scenario({.tokens = {2}});
  const World world(1, scenario.spec().config());
  const Call whole = scenario.dispatch(world, 0, Form::kViews);
  const Call send = whole.with("phase", "send");
  const Call receive = whole.with("phase", "receive");
  EXPECT_THAT([&] { world.launch(0, receive); }, IsRefused("nothing in flight"));
  world.launch(0, send);
  EXPECT_THAT(
      [&] { world.launch(0, send); },
      IsRefused("a dispatch is in flight on this rank, and its finish step must come next"));
  world.launch(0, receive);
  world.wait(0);
  scenario.expect_rows(world, 0, whole);
}

TEST(Faults, AnInputInABufferThatTheCallOverwritesIsRefused) {
  const Scenario scenario({.tokens = {2}});
  const World world(1, scenario.spec().config());
  EXPECT_THAT(
      [&] {
        scenario.dispatch(world, 0, Form::kCopies, 30,
                          {{"x", world.buffer(0, "recv_x", TILEMOE_BFLOAT16, {2, 24})}});
      },
      IsRefused("x lies in the group's buffer for recv_x"));
}

// Rank 0 is in its next call by the time that rank 1 destroys its old group. On a GPU, freeing
// anything then would wait for rank 0.
TEST(Faults, RanksOfOneProcessKeepTheirOldWindowsUntilTheNextRecovery) {
  World world(2, {.hidden = 1, .max_tokens = 1});
  const std::weak_ptr<Group> first = find_group(world.info().name);
  const Call::Tensors sent{{"send_data", numbers(TILEMOE_INT32, {2}, {7, 7})}};
  const std::array received{Tensor(TILEMOE_INT32, {2}), Tensor(TILEMOE_INT32, {2})};
  world.each([&](int rank) {
    std::shared_ptr<tilemoeGroup> old = world.recover(rank);
    sleep_ms(20 * rank);
    old.reset();
    Call::Tensors tensors = sent;
    tensors["recv_data"] = received[rank];
    world.launch(rank, Call("notify_dispatch", tensors, {{"group", world[rank]}}));
    world.wait(rank);
    world.check(rank);
    EXPECT_THAT(received[rank].numbers(), Each(7));
  });
  EXPECT_FALSE(first.expired());
  world.each([&](int rank) { world.recover(rank); });
  EXPECT_TRUE(first.expired());
}

// Two threads bootstrap through the all-gather callback. Returns what each was told.
std::vector<std::string> create_pair(const std::array<tilemoeGroupConfig, 2>& configs) {
  struct Table {
    std::barrier<> barrier{2};
    std::array<const void*, 2> offers{};
  } table;
  struct Seat {
    Table* table;
    int rank;
  };
  const tilemoeAllGather gather = [](const void* mine, void* all, size_t bytes, void* user) {
    const auto [shared, rank] = *static_cast<Seat*>(user);
    shared->offers[rank] = mine;
    shared->barrier.arrive_and_wait();
    for (size_t i = 0; i < 2; ++i)
      std::memcpy(static_cast<char*>(all) + i * bytes, shared->offers[i], bytes);
    shared->barrier.arrive_and_wait();
    return 0;
  };
  std::vector<std::string> errors(2);
  const auto join = [&](int rank) {
    Seat seat{&table, rank};
    tilemoeGroup* group = nullptr;
    if (tilemoeGroupCreate(&configs[rank], rank, 2, gather, &seat, &group) != TILEMOE_SUCCESS)
      errors[rank] = tilemoeLastError();
    tilemoeGroupDestroy(group);
  };
  std::jthread other(join, 1);
  join(0);
  other.join();
  return errors;
}

TEST(Faults, AGroupIsMadeOnEveryRankOrOnNone) {
  using testing::HasSubstr;
  const tilemoeGroupConfig usual{.device = device(), .hidden = 8, .max_tokens = 4};
  const auto with = [&](auto change) {
    tilemoeGroupConfig odd = usual;
    change(odd);
    return create_pair({usual, odd});
  };
  EXPECT_THAT(create_pair({usual, usual}), Each(""));
  EXPECT_THAT(with([](auto& odd) { odd.max_tokens = 8; }),
              Each(HasSubstr("disagree on max_tokens: rank 0 has 4, rank 1 has 8")));
  EXPECT_THAT(with([](auto& odd) { odd.dtype = TILEMOE_INT8; }),
              Each(HasSubstr("disagree on dtype: rank 0 has float32, rank 1 has int8")));
  EXPECT_THAT(with([](auto& odd) { odd.max_topk = 33; }),
              Each(HasSubstr("max_topk is 33, outside 1 to 32 (on rank 1)")));
  EXPECT_THAT(with([](auto& odd) { odd.timeout_s = -1; }), Each(HasSubstr("timeout_s is -1")));
  EXPECT_THAT(with([](auto& odd) { odd.device.index = 99; }),
              Each(HasSubstr("there is no device")));
}

}  // namespace
}  // namespace tilemoe::test
