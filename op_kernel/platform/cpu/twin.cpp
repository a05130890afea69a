// This file and fiber.cpp are built without ThreadSanitizer's instrumentation: all fibers share the
// scheduler's state, and that is no race of the kernel's.
#include "op_kernel/platform/cpu/twin.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "op_kernel/platform/cpu/fiber.h"
#include "op_kernel/platform/cpu/late_copies.h"
#include "op_kernel/platform/types.h"
#include "tiling/error.h"

namespace tilemoe::twin {

thread_local constinit const Position* position = nullptr;

namespace {

// NaN as a float of any width, and far out of range as an index.
constexpr uint32_t kPoison = 0x7fc17fc1;

// Passes in which every fiber only spins, after which the host thread sleeps between passes.
constexpr int kEagerPasses = 200;

void (*idle_hook)() = [] {};

enum class Meeting : uint8_t {
  kBallot,
  kShuffle,
  kBroadcast,
  kMatch,
  kMax,
  kTogether,
  kWaveSync,
  kBarrier
};

// Where the threads of a wave or a block wait for each other. A thread can be one meeting ahead of
// another but not two, so what a meeting leaves behind is kept by the parity of its round.
struct Place {
  int arrived = 0;
  int round = 0;
  Meeting meeting{};
  std::array<uint64_t, 2> votes{};                          // Lanes, or for a block dissenters.
  std::array<std::array<uint32_t, kWaveSize>, 2> values{};  // By lane.
  std::array<void*, kWaveSize> given{};                     // To together().
  int from = 0;                                             // The lane that a broadcast reads.
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
  int batch;
};

struct Block;

struct Thread : Position {
  Fiber* fiber;
  Block* owner;
  std::vector<Copy> copies;  // Those under way.
  int batches;
  bool awaited;  // The previous kernel.
};

struct Block {
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::vector<Thread> threads;
  std::vector<Place> waves;
  Place barrier;
  std::vector<Word> shared;
  int running = 0;
  int cluster_syncs = 0;
  int held_back = 0;  // Passes that a seeded schedule makes it sit out.
};

// One for each host thread, so that ranks on different threads run side by side.
class Machine {
 public:
  static Machine& instance() {
    static thread_local const Lease lease;
    return *lease.machine;
  }

  void run(Entry entry, void** arguments, const Launch& launch, bool early) {
    entry_ = entry;
    arguments_ = arguments;
    launch_ = launch;
    early_ = early;
    mixed_ = reached_ended_ = false;
    next_block_ = 0;
    ready_.clear();
    spinning_.clear();
    reseed();
    residents_ = 0;
    for (int i = 0; i < Size{}.cores; i += launch.cluster_blocks) add_resident();

    int idle_passes = 0;
    while (!ready_.empty() || !spinning_.empty()) {
      if (ready_.empty()) {
        ready_.swap(spinning_);
        if (!progressed_) add_resident();
        if (!holding_) wait_for_peers(++idle_passes);
      }
      progressed_ = holding_ = false;
      run_pass();
      if (progressed_) idle_passes = 0;
    }
    for (const Block& block : residents()) {
      if (block.running > 0) report_stuck(block);
    }
  }

  // Returns the parity under which the meeting's results are kept.
  int meet(Place& place, Meeting meeting, int first, int count) {
    const int parity = place.round % 2;
    const bool orders_memory = meeting >= Meeting::kWaveSync;
    if (orders_memory) release(&place.votes[parity]);
    if (place.arrived > 0 && place.meeting != meeting) mixed_ = true;
    place.meeting = meeting;

    if (++place.arrived == count) {
      place.arrived = 0;
      ++place.round;
      for (int i = first; i < first + count; ++i) ready_.push_back(&self().owner->threads[i]);
      progressed_ |= meeting == Meeting::kBarrier;
    }
    self().fiber->suspend();
    if (orders_memory) acquire(&place.votes[parity]);
    return parity;
  }

  void disagree() { mixed_ = true; }
  void progress() { progressed_ = true; }

  void spin() {
    spinning_.push_back(&self());
    self().fiber->suspend();
  }

  std::span<Block> cluster_of(const Block& block) {
    const auto size = static_cast<size_t>(launch_.cluster_blocks);
    return std::span(blocks_).subspan((&block - blocks_.data()) / size * size, size);
  }

  void* cluster_shared(int rank) {
    Block& block = cluster_of(*self().owner)[rank];
    reached_ended_ |= block.running == 0;
    return block.shared.data();
  }

  static Thread& self() { return *static_cast<Thread*>(const_cast<Position*>(position)); }

 private:
  // Stacks are slow to make, so a thread that ends leaves its machine to the next.
  struct Lease {
    struct Spares {
      std::mutex mutex;
      std::vector<Machine*> machines;
    };
    static inline Spares& spares = *new Spares;
    Machine* machine;

    Lease() {
      const std::scoped_lock lock(spares.mutex);
      if (spares.machines.empty()) spares.machines.push_back(new Machine);
      machine = spares.machines.back();
      spares.machines.pop_back();
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      const std::scoped_lock lock(spares.mutex);
      spares.machines.push_back(machine);
    }
  };

  static void thread_main(void* argument) {
    const Machine& machine = *static_cast<Machine*>(argument);
    acquire(&self().owner->shared);
    machine.entry_(machine.arguments_);
    release(&self().owner->running);
  }

  // TILEMOE_TWIN_SEED shuffles the order of threads, and holds blocks back.
  void reseed() {
    const char* setting = std::getenv("TILEMOE_TWIN_SEED");
    const std::string seed = setting == nullptr ? "" : setting;
    if (seed == seed_) return;
    seed_ = seed;
    random_.seed(std::hash<std::string>{}(seed));
  }

  // Every resident block needs stacks, so most cores stay idle until the others only wait.
  void add_resident() {
    if (residents_ + launch_.cluster_blocks > blocks_.size()) return;
    for (int i = 0; i < launch_.cluster_blocks; ++i) load(blocks_[residents_++]);
  }

  std::span<Block> residents() { return {blocks_.data(), residents_}; }

  // Gives a free core the next block, if there is one.
  void load(Block& block) {
    block.running = 0;
    if (next_block_ == launch_.blocks) return;
    const int index = next_block_++;
    // A new allocation of the exact size, for AddressSanitizer to guard.
    block.shared = std::vector<Word>(ceil_div(launch_.shared_bytes, sizeof(Word)),
                                     {{kPoison, kPoison, kPoison, kPoison}});
    block.waves.assign(launch_.threads / kWaveSize, {});
    block.barrier = {};
    block.running = launch_.threads;
    block.held_back = block.cluster_syncs = 0;
    block.threads.resize(launch_.threads);
    for (int i = 0; i < launch_.threads; ++i) {
      if (i == std::ssize(block.fibers))
        block.fibers.push_back(std::make_unique<Fiber>(fibers_made_++));
      block.threads[i] = {{index, launch_.blocks, i, launch_.threads, block.shared.data()},
                          block.fibers[i].get(),
                          &block};
      block.fibers[i]->start(&thread_main, this);
      ready_.push_back(&block.threads[i]);
    }
    release(&block.shared);
  }

  void run_pass() {
    pass_.clear();
    pass_.swap(ready_);
    if (!seed_.empty()) {
      std::ranges::shuffle(pass_, random_);
      for (Block& block : residents()) {
        block.held_back = random_() % 64 == 0 ? static_cast<int>(random_() % 32)
                                              : std::max(block.held_back - 1, 0);
      }
    }
    for (Thread* thread : pass_) {
      Block& block = *thread->owner;
      if (block.held_back > 0) {
        spinning_.push_back(thread);
        holding_ = true;
        continue;
      }
      position = thread;
      thread->fiber->resume();
      if (mixed_) {
        fail(Status::kRuntime, "in block ", thread->block, ", lanes of wave ",
             thread->thread / kWaveSize,
             " reached different collectives, or broadcast from different lanes");
      }
      if (reached_ended_) {
        fail(Status::kRuntime, "block ", thread->block,
             " reached the shared memory of a block that had ended");
      }
      if (!thread->fiber->finished()) continue;
      if (early_ && !thread->awaited) {
        fail(Status::kRuntime, "in block ", thread->block, ", thread ", thread->thread,
             " of an early kernel never awaited the previous one");
      }
      if (--block.running > 0) continue;
      acquire(&block.running);
      const std::span<Block> cluster = cluster_of(block);
      if (std::ranges::any_of(cluster, &Block::running)) continue;
      for (Block& free : cluster) load(free);
    }
  }

  static void wait_for_peers(int idle_passes) {
    if (idle_passes < kEagerPasses) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      idle_hook();
    }
  }

  [[noreturn]] void report_stuck(const Block& block) const {
    const int index = block.threads[0].block;
    for (size_t wave = 0; wave < block.waves.size(); ++wave) {
      if (const int arrived = block.waves[wave].arrived; arrived > 0) {
        fail(Status::kRuntime, "in block ", index, ", only ", arrived, " of ", kWaveSize,
             " lanes of wave ", wave, " reached a collective");
      }
    }
    fail(Status::kRuntime, "in block ", index, ", only ", block.barrier.arrived, " of ",
         launch_.threads, " threads reached a barrier");
  }

  Entry entry_ = nullptr;
  void** arguments_ = nullptr;
  Launch launch_;
  bool early_ = false;
  std::vector<Block> blocks_ = std::vector<Block>(size().cores);
  size_t residents_ = 0;
  int next_block_ = 0;
  size_t fibers_made_ = 0;

  // Fibers push to these, and must not be the ones to allocate: ThreadSanitizer would see that.
  static std::vector<Thread*> queue() {
    std::vector<Thread*> threads;
    threads.reserve(size().cores * size_t{kMaxThreads});
    return threads;
  }
  std::vector<Thread*> pass_ = queue();
  std::vector<Thread*> ready_ = queue();
  std::vector<Thread*> spinning_ = queue();

  bool progressed_ = false;
  bool holding_ = false;  // Whether the last pass held a block back.
  bool mixed_ = false;
  bool reached_ended_ = false;
  std::string seed_;
  std::mt19937_64 random_;
};

struct Gathered {
  const Place& place;
  int parity;
};

Gathered gather(Meeting meeting, uint32_t value) {
  const Thread& self = Machine::self();
  const int lane = self.thread % kWaveSize;
  Place& place = self.owner->waves[self.thread / kWaveSize];
  uint64_t& votes = place.votes[place.round % 2];
  votes = (place.arrived == 0 ? 0 : votes) | uint64_t{value != 0} << lane;
  place.values[place.round % 2][lane] = value;
  return {place, Machine::instance().meet(place, meeting, self.thread - lane, kWaveSize)};
}

Size read_size() {
  constexpr int kMaxCores = 1024;
  Size size;
  const char* setting = std::getenv("TILEMOE_TWIN_SIZE");
  if (setting == nullptr) return size;
  std::istringstream in(setting);
  char by = 0;
  if (!(in >> size.cores >> by >> size.threads) || !in.eof() || by != 'x' || size.cores < 1 ||
      size.cores > kMaxCores || size.threads < Size{}.threads || size.threads > kMaxThreads ||
      !std::has_single_bit(static_cast<unsigned>(size.threads))) {
    refuse("TILEMOE_TWIN_SIZE is '", setting, "', but must be like 132x1024: 1 to ", kMaxCores,
           " cores, and 128, 256, 512 or 1024 threads a block");
  }
  return size;
}

}  // namespace

const Size& size() {
  static const Size kSize = read_size();
  return kSize;
}

void run(Entry entry, void** arguments, const Launch& launch, bool early) {
  if (launch.blocks < 1 || launch.threads < 1 || launch.threads > kMaxThreads ||
      launch.threads % kWaveSize != 0) {
    fail(Status::kRuntime, "cannot launch ", launch.blocks, " blocks of ", launch.threads,
         " threads");
  }
  if (launch.cluster_blocks > size().cores || launch.blocks % launch.cluster_blocks != 0) {
    fail(Status::kRuntime, "cannot launch ", launch.blocks, " blocks in clusters of ",
         launch.cluster_blocks, " on ", size().cores, " cores");
  }
  Machine::instance().run(entry, arguments, launch, early);
}

void set_idle_hook(void (*hook)()) { idle_hook = hook; }

void await_previous() { Machine::self().awaited = true; }

uint64_t ballot(bool predicate) {
  const auto [place, parity] = gather(Meeting::kBallot, predicate ? 1 : 0);
  return place.votes[parity];
}

uint32_t shuffle(uint32_t value, int from) {
  const auto [place, parity] = gather(Meeting::kShuffle, value);
  return place.values[parity][from & (kWaveSize - 1)];
}

uint32_t broadcast(uint32_t value, int from) {
  const Thread& self = Machine::self();
  Place& wave = self.owner->waves[self.thread / kWaveSize];
  if (wave.arrived > 0 && wave.from != from) Machine::instance().disagree();
  wave.from = from;
  const auto [place, parity] = gather(Meeting::kBroadcast, value);
  return place.values[parity][from & (kWaveSize - 1)];
}

uint64_t match(uint32_t value) {
  const auto [place, parity] = gather(Meeting::kMatch, value);
  uint64_t lanes = 0;
  for (int lane = 0; lane < kWaveSize; ++lane)
    lanes |= uint64_t{place.values[parity][lane] == value} << lane;
  return lanes;
}

uint32_t max(uint32_t value) {
  const auto [place, parity] = gather(Meeting::kMax, value);
  uint32_t largest = 0;
  for (const uint32_t other : place.values[parity]) largest = other > largest ? other : largest;
  return largest;
}

void sync_wave() { gather(Meeting::kWaveSync, 0); }

void together(void* mine, void (*work)(void* const* lanes)) {
  const Thread& self = Machine::self();
  const int lane = self.thread % kWaveSize;
  Place& place = self.owner->waves[self.thread / kWaveSize];
  place.given[lane] = mine;
  if (place.arrived == kWaveSize - 1 && place.meeting == Meeting::kTogether)
    work(place.given.data());
  Machine::instance().meet(place, Meeting::kTogether, self.thread - lane, kWaveSize);
}

bool sync_block(bool vote) {
  const Thread& self = Machine::self();
  Place& place = self.owner->barrier;
  uint64_t& dissenters = place.votes[place.round % 2];
  dissenters = (place.arrived == 0 ? 0 : dissenters) + (vote ? 0 : 1);
  return place.votes[Machine::instance().meet(place, Meeting::kBarrier, 0, self.threads)] == 0;
}

int cluster_rank() {
  const Block& block = *Machine::self().owner;
  return static_cast<int>(&block - Machine::instance().cluster_of(block).data());
}

void* cluster_shared(int rank) { return Machine::instance().cluster_shared(rank); }

void sync_cluster() {
  const Thread& self = Machine::self();
  const int count = self.owner->cluster_syncs + 1;
  sync_block(true);
  self.owner->cluster_syncs = count;
  for (const Block& block : Machine::instance().cluster_of(*self.owner)) {
    while (block.cluster_syncs < count) relax();
  }
  sync_block(true);
}

void copy_late(void* to, const void* from, int bytes) {
  Thread& self = Machine::self();
  std::memset(to, 0xff, bytes);
  self.copies.push_back({to, from, bytes, self.batches});
}

void commit_copies() { ++Machine::self().batches; }

void await_copies(int pending) {
  Thread& self = Machine::self();
  auto copy = self.copies.begin();
  for (; copy != self.copies.end() && copy->batch < self.batches - pending; ++copy) {
    constexpr Word kZeros{};
    std::memcpy(copy->to, copy->from != nullptr ? copy->from : &kZeros, copy->bytes);
  }
  self.copies.erase(self.copies.begin(), copy);
}

void progress() { Machine::instance().progress(); }

void relax() { Machine::instance().spin(); }

}  // namespace tilemoe::twin
