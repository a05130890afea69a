// The normal mode by expert, on ranks that run freely. ThreadSanitizer runs this suite.
#include "tests/ut/exchange/world.h"

namespace tilemoe::test {
namespace {

constexpr int kRanks = 2;
constexpr int kTopK = 32;
constexpr int kExperts = kTopK;
constexpr int kPull = 47;
constexpr int kPush = 57;

// Every token goes to every expert, so it comes back as itself times top-k. A rank's rows
// are stamped with the round, and one rank or another dawdles before it answers.
void go_round(int tokens, int rounds) {
  const World world(kRanks, {.dtype = TILEMOE_FLOAT32,
                             .hidden = 1,
                             .max_tokens = tokens,
                             .max_topk = kTopK,
                             .blocks = 2});
  std::vector<double> ids(size_t{kTopK} * tokens);
  for (size_t route = 0; route < ids.size(); ++route)
    ids[route] = static_cast<int>(route % kExperts);
  const Calls sent = world.calls([&](int rank) {
    return Call("dispatch_by_expert",
                {{"x", Tensor(TILEMOE_FLOAT32, {tokens, 1})},
                 {"topk_ids", numbers(TILEMOE_INT32, {tokens, kTopK}, ids)}},
                {{"group", world[rank]}, {"num_experts", int64_t{kExperts}}});
  });
  const auto combines = [&](int32_t key) {
    return world.calls([&](int rank) {
      Call::Tensors tensors;
      for (const char* name : {"packed_x", "slot_map", "token_slots", "rank_counts"})
        tensors[name] = sent[rank][name];
      return Call("combine_by_expert", tensors, {{"group", world[rank]}}, key);
    });
  };
  const Calls pulls = combines(kPull);
  const Calls pushes = combines(kPush);

  world.each([&](int rank) {
    for (int round = 0; round < rounds; ++round) {
      std::vector<double> x;
      std::vector<double> sums;
      for (int token = 0; token < tokens; ++token) {
        x.push_back(((round * kRanks + rank) * tokens) + token);
        sums.push_back(kTopK * x.back());
      }
      sent[rank]["x"].write(encode(TILEMOE_FLOAT32, x));
      world.launch(rank, sent[rank]);
      if (round % kRanks == rank) sleep_ms(2);
      const Call& returned = (round % 3 == 0 ? pushes : pulls)[rank];
      if (round % 4 != 1) world.launch(rank, returned);  // Or two dispatches in a row.
      world.wait(rank);
      world.check(rank);
      ASSERT_TRUE(round % 4 == 1 || returned["y"].numbers() == sums) << "round " << round;
    }
  });
}

TEST(Protocol, EveryBlockRegroupsWhatOthersWrote) { go_round(3, std::max(100 / slowness(), 4)); }

}  // namespace
}  // namespace tilemoe::test
