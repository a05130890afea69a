// Calls of equal shapes that are nevertheless different calls.
#include <array>
#include <cstring>

#include "tests/ut/exchange/world.h"

namespace tilemoe::test {
namespace {

using testing::Each;

constexpr int kRanks = 3;
constexpr int kTokens = 2;
constexpr int kHidden = 8;
constexpr tilemoeGroupConfig kConfig{
    .dtype = TILEMOE_FLOAT32, .hidden = kHidden, .max_tokens = kTokens, .ll_max_tokens = kTokens};

// A router whose rows are one-hot, as few of its words as can tell it from another.
Tensor router(int layer) {
  constexpr int kExperts = 4;
  std::vector<double> values(size_t{kExperts} * kHidden);
  for (int expert = 0; expert < kExperts; ++expert)
    values[expert * kHidden + (expert + layer) % kHidden] = 1;
  return numbers(TILEMOE_BFLOAT16, {kExperts, kHidden}, values);
}

// Each rank has one expert, and every token goes to all, so every call has the same counts.
class Identity : public testing::TestWithParam<const char*> {
 protected:
  bool is(const char* op) const { return std::strcmp(GetParam(), op) == 0; }

  Call dispatch(const World& world, int rank, Call::Tensors tensors = {}, int64_t bound = 0) const {
    tensors["x"] = numbers(TILEMOE_FLOAT32, {kTokens, kHidden},
                           std::vector<double>(size_t{kTokens} * kHidden, 1));
    tensors["topk_ids"] = numbers(TILEMOE_INT32, {kTokens, kRanks}, {0, 1, 2, 2, 1, 0});
    return {GetParam(),
            tensors,
            {{"group", world[rank]}, {"num_experts", int64_t{kRanks}}, {"token_bound", bound}}};
  }

  // Returns the rows that arrived, along the handle of `sent`.
  Call combine(const World& world, int rank, const Call& sent, bool named = true) const {
    Call::Tensors tensors;
    const auto pass = [&](const char* name, const char* output) { tensors[name] = sent[output]; };
    if (named) pass("dispatch_id", is("dispatch") ? "dispatch_id_out" : "dispatch_id");
    pass("token_slots", is("dispatch") ? "token_slots_out" : "token_slots");
    const char* op = "ll_combine";
    if (is("dispatch")) {
      op = "combine";
      pass("x", "recv_x");
      pass("rank_counts", "rank_counts_out");
    } else if (is("dispatch_by_expert")) {
      op = "combine_by_expert";
      for (const char* name : {"packed_x", "slot_map", "rank_counts"}) pass(name, name);
    } else if (is("ll_dispatch")) {
      pass("x", "recv_x");
      pass("recv_counts", "recv_rows");
    } else {
      pass("x", "recv_x");
      pass("recv_counts", "recv_tokens");
      for (const char* name : {"slot_map", "layout_range"}) pass(name, name);
    }
    return {op, tensors, {{"group", world[rank]}}};
  }

  static void expect_mismatch(const World& world, const std::string& text) {
    for (int rank = 0; rank < world.ranks(); ++rank)
      EXPECT_THAT([&] { world.check(rank); }, Fails(Status::kMismatch, text)) << "rank " << rank;
  }
};

INSTANTIATE_TEST_SUITE_P(Dispatches, Identity,
                         testing::Values("dispatch", "dispatch_by_expert", "ll_dispatch",
                                         "ll_dispatch_by_expert"));

TEST_P(Identity, EqualOrUnstatedOnesPass) {
  const World world(kRanks, kConfig);
  const Calls sent = world.calls([&](int rank) {
    return rank == 1 ? dispatch(world, rank) : dispatch(world, rank, {{"layer_id", router(0)}}, 2);
  });
  world.run(sent);
  const Calls returned =
      world.calls([&](int rank) { return combine(world, rank, sent[rank], rank != 2); });
  world.run(returned);
  for (int rank = 0; rank < kRanks; ++rank) {
    world.check(rank);
    EXPECT_THAT(returned[rank]["y"].numbers(), Each(kRanks));
  }
}

TEST_P(Identity, LayersThatDifferFailEvenARankThatStatesNone) {
  const World world(kRanks, kConfig);
  world.run(world.calls([&](int rank) {
    return rank == 0 ? dispatch(world, rank) : dispatch(world, rank, {{"layer_id", router(rank)}});
  }));
  expect_mismatch(world, "ranks disagree on the layer: rank 1 has");
}

TEST_P(Identity, APlannedCallCarriesThePresentWeights) {
  const World world(kRanks, kConfig);
  const Calls sent =
      world.calls([&](int rank) { return dispatch(world, rank, {{"layer_id", router(0)}}); });
  world.run(sent);
  world.check(0);
  sent[2]["layer_id"].write(router(1).read());
  world.run_in_lockstep(sent);
  expect_mismatch(world, "the layer");
}

TEST_P(Identity, BoundsThatDifferFail) {
  const World world(kRanks, kConfig);
  world.run(world.calls([&](int rank) { return dispatch(world, rank, {}, rank == 2 ? 9 : 2); }));
  expect_mismatch(world, "ranks disagree on max_tokens: rank 0 has 2, rank 2 has 9");

  tilemoeFault fault{};
  ASSERT_TRUE(tilemoeLastFault(&fault));
  EXPECT_STREQ(fault.kind, "signature");
  EXPECT_STREQ(fault.field, "bound");
  EXPECT_STREQ(fault.op, GetParam());
  fault.peer = 18;
  EXPECT_THAT([&] { check(tilemoeRaiseFault(&fault)); }, Fails(Status::kMismatch, "rank 18 has 9"));
}

TEST_P(Identity, HandlesOfDifferentDispatchesFail) {
  tilemoeGroupConfig config = kConfig;
  config.first_epoch = (uint64_t{1} << 32) + 5;
  const World world(kRanks, config);
  std::array<Calls, 2> sent;
  for (Calls& calls : sent) {
    calls = world.calls([&](int rank) { return dispatch(world, rank); });
    world.run(calls);
  }
  world.run(world.calls([&](int rank) { return combine(world, rank, sent[rank % 2][rank]); }));
  expect_mismatch(world, "the handle: rank 0 has that of call 5, rank 1 has that of call 6");
}

TEST(Faults, ADifferenceInBoundsIsNamedBeforeTheOpThatFollowsFromIt) {
  const World world(2, kConfig);
  world.run(world.calls([&](int rank) {
    return Call(rank == 0 ? "ll_dispatch" : "dispatch",
                {{"x", Tensor(TILEMOE_FLOAT32, {1, kHidden})},
                 {"topk_ids", numbers(TILEMOE_INT32, {1, 1}, {0})}},
                {{"group", world[rank]}, {"num_experts", 2}, {"token_bound", 1 + rank}});
  }));
  for (const int rank : {0, 1})
    EXPECT_THAT([&] { world.check(rank); }, Fails(Status::kMismatch, "disagree on max_tokens"));
}

}  // namespace
}  // namespace tilemoe::test
