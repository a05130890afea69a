// Groups on several nodes: frames against the goldens, and NCCL's contract against a stand-in.
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "op_host/api/guard.h"
#include "op_host/exchange/internode/loopback.h"
#include "op_host/exchange/internode/nccl.h"
#include "op_host/exchange/topology.h"
#include "tests/ut/exchange/scenario.h"

namespace tilemoe::test {
namespace {

using internode::NcclApi;

World in_nodes_of(int size, const Spec& spec, double timeout_s = 0) {
  const tilemoeGroupOption options[]{{"node_size", {.i = size}}, {}};
  tilemoeGroupConfig config = spec.config();
  config.timeout_s = timeout_s;
  return {spec.ranks(), config, options};
}

void run_together(const World& world, const Calls& calls) {
  world.each([&](int rank) { world.launch(rank, calls[rank]); });
}

// Each token has all its routes on one node, so the sums are those of one node too.
Spec tokens_that_keep_to_a_node(int nodes, int size, uint64_t seed) {
  Spec spec{.experts = 2 * nodes * size, .topk = 3, .hidden = 40, .scales = 2, .seed = seed};
  for (int rank = 0; rank < nodes * size; ++rank) spec.tokens.push_back((5 + rank + seed) % 6);
  spec.route = [=](int rank, int token, int k) {
    const int node = static_cast<int>((rank + token + seed) % nodes);
    return (token + k) % 4 == 3 ? -1 : 2 * size * node + (token + k * k) % (2 * size);
  };
  return spec;
}

void round_trip(const World& world, const Scenario& scenario) {
  const Calls sent = scenario.dispatches(world, Form::kCopies);
  run_together(world, sent);
  const Calls returned = world.calls(
      [&](int rank) { return scenario.combine(world, rank, sent[rank], Form::kCopies, 40, true); });
  run_together(world, returned);
  for (int rank = 0; rank < world.ranks(); ++rank) {
    world.check(rank);
    scenario.expect_rows(world, rank, sent[rank]);
    scenario.expect_counts(rank, sent[rank]);
    scenario.expect_sums(rank, returned[rank], true);
  }
}

#define SKIP_ON_GPU() \
  if (on_gpu()) GTEST_SKIP() << "GPUs on several nodes need a process for each rank"

// With no barrier between the calls, a rank that is ahead could overwrite a frame that is being
// read.
TEST(Protocol, FramesAreReusedBetweenNodes) {
  SKIP_ON_GPU();
  const Scenario scenarios[]{Scenario(tokens_that_keep_to_a_node(2, 2, 0)),
                             Scenario(tokens_that_keep_to_a_node(2, 2, 1))};
  const World world = in_nodes_of(2, scenarios[0].spec());
  world.each([&](int rank) {
    for (int round = 0; round < 4; ++round) {
      const Scenario& scenario = scenarios[round % 2];
      const Call sent = scenario.dispatch(world, rank, Form::kCopies);
      const Call returned = scenario.combine(world, rank, sent, Form::kCopies);
      if (rank == round) sleep_ms(5);
      world.launch(rank, sent);
      world.launch(rank, returned);
      world.check(rank);
      scenario.expect_rows(world, rank, sent);
      scenario.expect_sums(rank, returned);
    }
  });
}

TEST(Nodes, ARoundTripMeetsTheGoldens) {
  SKIP_ON_GPU();
  for (const auto [nodes, size] : {std::array{4, 2}, {3, 1}}) {
    Spec spec = tokens_that_keep_to_a_node(nodes, size, 2);
    if (size == 1) spec.hidden = 7, spec.placement = {.skew = 1, .padding = 3};
    round_trip(in_nodes_of(size, spec), Scenario(spec));
  }
}

TEST(Nodes, FramesThatATransportDidNotDeliverAreNotTakenForNew) {
  SKIP_ON_GPU();
  const Scenario scenario(tokens_that_keep_to_a_node(2, 1, 0));
  const World world = in_nodes_of(1, scenario.spec());
  const Calls sent = scenario.dispatches(world, Form::kCopies);
  run_together(world, sent);
  const tilemoeTransport idle{.start = [](const tilemoeMessage*, size_t, void*) { return 0; },
                              .poll = [](int32_t* awaited, void*) { return *awaited = -1, 0; },
                              .abort = [](void*) {}};
  world[0]->member->group()->open_rail(idle, nullptr);
  world.launch(0, sent[0]);
  EXPECT_THAT([&] { world.check(0); }, Fails(Status::kTimeout, "lost its link to rank 1"));
}

TEST(Nodes, TheTwinNeedsATransport) {
  SKIP_ON_GPU();
  const tilemoeGroupConfig config{.hidden = 8, .max_tokens = 1};
  const tilemoeGroupOption options[]{{"node_size", {.i = 1}}, {}};
  const auto with_a_copy = [](const void* mine, void* all, size_t /*bytes*/, void* /*user*/) {
    auto* ranks = static_cast<RankInfo*>(all);
    ranks[0] = ranks[1] = *static_cast<const RankInfo*>(mine);
    ranks[1].rank = 1;
    return 0;
  };
  tilemoeGroup* group = nullptr;
  EXPECT_THAT(
      [&] { check(tilemoeGroupCreateV2(&config, options, 0, 2, with_a_copy, nullptr, &group)); },
      IsRefused("on 2 nodes, which on the CPU twin need the option 'transport'"));
}

TEST(Nodes, TheyShrinkUntilAllTheirRanksMapEachOther) {
  std::vector<RankInfo> ranks(12);
  for (int rank = 0; rank < 12; ++rank) ranks[rank].rank = rank;
  EXPECT_EQ(mappable_node_size(ranks, 12), 12);
  for (const auto [rank, peer, size] : {std::array{0, 11, 6}, {8, 7, 4}, {3, 0, 2}, {0, 1, 1}}) {
    ranks[rank].unmapped.add(peer);
    EXPECT_EQ(mappable_node_size(ranks, 12), size);
  }
}

// A non-blocking NCCL over a Loopback, with graphs. A group of calls is in progress until its
// messages have come. It counts each breach of NCCL's rules, and its ncclCommAbort never returns
// while `graph` lives.
class FakeNccl final : public Graphs {
 public:
  explicit FakeNccl(int ranks, int node_size) : network_(ranks), comms_(ranks) {
    instance_ = this;
    for (int rank = 0; rank < ranks; ++rank) {
      comms_[rank].table = network_.table(rank);
      comms_[rank].local_rank = rank % node_size;
      comms_[rank].node_size = node_size;
    }
  }

  // The id holds the local rank.
  void connect(const World& world) {
    world.each([&](int rank) {
      Group& group = *world[rank]->member->group();
      const NcclApi::UniqueId id{{static_cast<char>(comms_[rank].local_rank)}};
      group.open_rail(std::make_unique<internode::NcclTransport>(kApi, id, group.device(), *this,
                                                                 group.shape()));
      group.rail()->connect();
    });
  }

  Executable record(int /*device*/, void* /*stream*/, const Enqueue& enqueue) override {
    const auto swap = recording_ = std::make_shared<Swap>();
    const bool ok = enqueue();
    recording_.reset();
    return ok ? swap : nullptr;
  }

  Kernels intercept(int /*device*/, void* /*stream*/, const std::function<void()>& enqueue,
                    const std::function<Callback(Callback)>& replace,
                    const Kernels& /*earlier*/) override {
    enqueue();
    recording_->host_node = {post, recording_.get()};
    if (recording_->comm != without_proxy_) recording_->host_node = replace(recording_->host_node);
    return {};
  }

  void add_switch(int /*device*/, void* /*stream*/, void* /*kernel*/, const Switch& /*control*/,
                  const Kernels& /*earlier*/) override {}

  void replay(int /*device*/, const Executable& executable, void* /*stream*/) override {
    const Swap& swap = *static_cast<Swap*>(executable.get());
    Comm& comm = *swap.comm;
    comm.last_graph = executable;
    if (before_replay) before_replay(static_cast<int>(&comm - comms_.data()));
    swap.host_node.function(swap.host_node.data);
    while (!comm.gone && !comm.is_done()) sleep_ms(0.1);
  }

  void take_proxy_from(int rank) { without_proxy_ = &comms_[rank]; }
  void replay_again(int rank) { replay(0, Executable(comms_[rank].last_graph), nullptr); }

  std::function<void(int rank)> before_replay;
  std::atomic<int> posts = 0;
  std::atomic<int> breaches = 0;
  std::atomic<int> groups = 0;
  std::atomic<int> aborted = 0;
  std::atomic<int> ended = 0;
  std::atomic<bool> graph = false;

 private:
  struct Comm {
    tilemoeTransport table;
    int local_rank;
    int node_size;
    std::mutex in_call;
    int starting = 3;  // Polls before it has joined.
    bool in_progress = true;
    std::atomic<bool> gone = false;
    std::vector<tilemoeMessage> messages;
    Executable last_graph;

    // As in NCCL, messages of unequal sizes and absent peers hang.
    bool is_done() const {
      int32_t awaited = -1;
      return table.poll(&awaited, table.user) == 0 && awaited < 0;
    }
  };

  struct Swap {
    Comm* comm;
    std::vector<tilemoeMessage> messages;
    Callback host_node;
  };

  static void post(void* data) {
    const Swap& swap = *static_cast<Swap*>(data);
    ++instance_->posts;
    swap.comm->table.start(swap.messages.data(), swap.messages.size(), swap.comm->table.user);
  }

  template <class Work>
  static int on(void* handle, bool must_be_idle, Work work) {
    Comm& comm = *static_cast<Comm*>(handle);
    const std::unique_lock lock(comm.in_call, std::try_to_lock);
    if (!lock || comm.gone || (must_be_idle && comm.in_progress)) ++instance_->breaches;
    return work(comm);
  }

  static int add(bool send, const void* data, size_t bytes, int peer, void* handle) {
    return on(handle, true, [&](Comm& comm) {
      comm.messages.push_back(
          {peer * comm.node_size + comm.local_rank, send, const_cast<void*>(data), bytes});
      grouped_ = &comm;
      return NcclApi::kSuccess;
    });
  }

  static int state(void* handle, int* result) {
    return on(handle, false, [&](Comm& comm) {
      if (comm.starting-- <= 0 && comm.is_done()) comm.in_progress = false;
      if (comm.in_progress) sleep_ms(0.1);
      *result = comm.in_progress ? NcclApi::kInProgress : NcclApi::kSuccess;
      return NcclApi::kSuccess;
    });
  }

  static int end(void* handle, bool aborts) {
    on(handle, !aborts, [](Comm& comm) { return comm.gone = true; });
    instance_->aborted += aborts ? 1 : 0;
    while (instance_->graph) sleep_ms(1);
    ++instance_->ended;
    return NcclApi::kSuccess;
  }

  static const NcclApi kApi;
  static inline FakeNccl* instance_ = nullptr;
  static inline thread_local Comm* grouped_ = nullptr;
  static inline thread_local std::shared_ptr<Swap> recording_;

  internode::Loopback network_;
  std::vector<Comm> comms_;
  const Comm* without_proxy_ = nullptr;
};

const NcclApi FakeNccl::kApi{
    .get_error_string = [](int) { return "an error"; },
    .get_unique_id = nullptr,
    .comm_init_rank_config =
        [](void** comm, int, NcclApi::UniqueId id, int node, NcclApi::Config* config) {
          instance_->breaches += config->blocking;
          *comm = &instance_->comms_[node * instance_->comms_[0].node_size + id.bytes[0]];
          return NcclApi::kInProgress;
        },
    .comm_get_async_error = state,
    .comm_finalize =
        [](void* comm) { return on(comm, true, [](Comm&) { return NcclApi::kSuccess; }); },
    .comm_destroy = [](void* comm) { return end(comm, false); },
    .comm_abort = [](void* comm) { return end(comm, true); },
    .group_start = [] { return NcclApi::kSuccess; },
    .group_end =
        [] {
          ++instance_->groups;
          return on(grouped_, true, [](Comm& comm) {
            Swap swap{&comm, std::exchange(comm.messages, {})};
            if (recording_) {
              *recording_ = std::move(swap);
            } else {
              post(&swap);
            }
            comm.in_progress = true;
            return NcclApi::kInProgress;
          });
        },
    .send = [](const void* data, size_t bytes, int, int peer, void* comm,
               void*) { return add(true, data, bytes, peer, comm); },
    .recv = [](void* data, size_t bytes, int, int peer, void* comm,
               void*) { return add(false, data, bytes, peer, comm); },
};

void await_ends(const FakeNccl& nccl, int count) {
  for (int waits = 0; nccl.ended < count && waits < 20000; ++waits) sleep_ms(1);
  EXPECT_EQ(nccl.ended, count);
  EXPECT_EQ(nccl.breaches, 0);
}

TEST(Nccl, ASwapIsOneGroupOfCallsThatIsMadeOnceAndAHealthyRailIsDestroyed) {
  SKIP_ON_GPU();
  const Scenario scenario(tokens_that_keep_to_a_node(3, 2, 3));
  FakeNccl nccl(6, 2);
  {
    const World world = in_nodes_of(2, scenario.spec());
    nccl.connect(world);
    nccl.groups = nccl.posts = 0;
    round_trip(world, scenario);
    round_trip(world, scenario);
    EXPECT_EQ(nccl.groups, 6 * 3);
    EXPECT_EQ(nccl.posts, 2 * 6 * 3);
    const Call sent = scenario.dispatch(world, 0, Form::kCopies);
    EXPECT_THAT([&] { sent.launch(reinterpret_cast<tilemoeStream>(2)); },
                IsRefused("per-thread default stream"));
  }
  await_ends(nccl, 6);
  EXPECT_EQ(nccl.aborted, 0);
}

TEST(Nccl, AnOverdueSwapIsAbortedAndNobodyWaitsForTheAbort) {
  SKIP_ON_GPU();
  const Scenario scenario(tokens_that_keep_to_a_node(3, 1, 4));
  FakeNccl nccl(3, 1);
  {
    const World world = in_nodes_of(1, scenario.spec(), 0.3);
    nccl.connect(world);
    nccl.graph = true;
    const Calls sent = scenario.dispatches(world, Form::kCopies);
    world.each([&](int rank) {
      if (rank == 1) return;
      world.launch(rank, sent[rank]);
      EXPECT_THAT([&] { world.check(rank); },
                  Fails(Status::kTimeout, "timed out after 0.3 s waiting for rank 1 on node 1"));
      EXPECT_THAT(sent[rank]["recv_rows"].numbers(), testing::ElementsAre(0));
    });
    const int posts = nccl.posts;
    nccl.replay_again(0);
    EXPECT_EQ(nccl.posts, posts) << "a replay reached the proxy after the abort";
    EXPECT_EQ(nccl.ended, 0);
    nccl.graph = false;
  }
  await_ends(nccl, 3);
  EXPECT_EQ(nccl.aborted, 2);
}

TEST(Nccl, BodiesOfUnequalSizesHangAndTheHeadersNameTheCause) {
  SKIP_ON_GPU();
  const Scenario wide({.tokens = {3, 3}, .hidden = 256});
  const Scenario narrow({.tokens = {3, 3}, .hidden = 8});
  FakeNccl nccl(2, 1);
  {
    const World world = in_nodes_of(1, wide.spec(), 0.5);
    nccl.connect(world);
    run_together(
        world, {wide.dispatch(world, 0, Form::kCopies), narrow.dispatch(world, 1, Form::kCopies)});
    for (const int rank : {0, 1})
      EXPECT_THAT([&] { world.check(rank); }, Fails(Status::kMismatch, "disagree on hidden"));
  }
  await_ends(nccl, 2);
}

TEST(Nccl, WithNoProxyAPeerLearnsOfAnAbortInTheSameCall) {
  SKIP_ON_GPU();
  const Scenario scenario(tokens_that_keep_to_a_node(2, 1, 0));
  FakeNccl nccl(2, 1);
  nccl.take_proxy_from(1);  // One end's doubt is enough.
  {
    const World world = in_nodes_of(1, scenario.spec());
    nccl.connect(world);
    round_trip(world, scenario);
    int swaps = 0;  // Its frames leave, and then it is aborted.
    nccl.before_replay = [&](int rank) {
      if (rank == 1 && ++swaps == 2) world[1]->member->group()->abort();
    };
    const Calls sent = scenario.dispatches(world, Form::kCopies);
    run_together(world, sent);
    EXPECT_THAT([&] { world.check(0); }, Fails(Status::kTimeout, "lost its link to rank 1"));
    EXPECT_THAT(sent[0]["recv_rows"].numbers(), testing::ElementsAre(0));
  }
  await_ends(nccl, 2);
}

TEST(Nccl, TheRealLibraryHasWhatIsCalled) {
  try {
    const NcclApi nccl = NcclApi::load(TILEMOE_CUDA);
    EXPECT_THAT(nccl.get_error_string(NcclApi::kInProgress), testing::HasSubstr("in progress"));
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr("GPUs on several nodes need libnccl.so.2"));
  }
}

}  // namespace
}  // namespace tilemoe::test
