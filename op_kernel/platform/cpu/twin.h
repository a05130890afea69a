// The CPU twin's machine: it runs a kernel's threads as fibers on the calling thread.
#pragma once

#include <cstdint>

#include "tiling/plan.h"

namespace tilemoe::twin {

inline constexpr int kWaveSize = TILEMOE_TWIN_WAVE;

// The most that a block can have.
inline constexpr int kMaxThreads = 1024;

// What tiling is offered. The default runs fastest as fibers, and TILEMOE_TWIN_SIZE sets another.
struct Size {
  int cores = 4;      // This many blocks can be resident. The rest wait their turn, as on a GPU.
  int threads = 128;  // In a block.
};

const Size& size();

struct Position {
  int block;
  int blocks;
  int thread;
  int threads;
  void* shared;
};

// Of the running fiber.
extern thread_local constinit const Position* position;

using Entry = void (*)(void** arguments);

// Throws if some threads wait at a barrier or collective that others never reach, or if the kernel
// is `early` and a thread ends without await_previous().
void run(Entry entry, void** arguments, const Launch& launch, bool early = false);

// `hook` is called on the host thread's own stack, whenever all fibers have long been spinning.
void set_idle_hook(void (*hook)());

void await_previous();

// Each waits for the whole wave.
uint64_t ballot(bool predicate);
uint32_t shuffle(uint32_t value, int from);
uint32_t broadcast(uint32_t value, int from);
uint64_t match(uint32_t value);
uint32_t max(uint32_t value);
void sync_wave();

// Calls `work` once, with what each lane of the wave gave, before any of them goes on.
void together(void* mine, void (*work)(void* const* lanes));

// Waits for the whole block, and returns whether `vote` holds in all of it.
bool sync_block(bool vote);

// The running block's place in its cluster, which is resident as a whole.
int cluster_rank();

// The shared memory of a block of that cluster. The launch fails if that block has ended.
void* cluster_shared(int rank);

// Waits for all threads of the cluster.
void sync_cluster();

// Lets every other fiber run first.
void relax();

}  // namespace tilemoe::twin
