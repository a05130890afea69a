// What Hopper adds: mbarriers, TMA, and wgmma by a warpgroup of four warps.
// Kernels that use them lie in a folder sm90, which nvcc compiles for sm_90a alone.
// The twin at a wave of 32 has a model of each, so a kernel's protocol and indexing run there.
//
//   shared_address(p)
//   keep_registers<kCount, kAtLaunch>()   setmaxnreg: the registers of a warpgroup's threads
//   Barrier                        an mbarrier. A phase ends when all arrivals and bytes are in.
//     init(arrivals), arrive(), expect(bytes), arrive_expecting(bytes)
//     arrive_after_copies()          once the thread's cp.async copies so far are complete
//     arrive_after_copies_and_stores()   the same, and it releases the thread's stores
//     wait(parity)                   until the latest phase of that parity is complete
//     sleep(parity)                  the same, and it takes no issue slots meanwhile
//     arrive_in(rank)                at the same mbarrier of that block of the cluster
//     send(rank, to, value)          st.async: four bytes to that block, counted by its mbarrier
//   cluster_sync()                 a barrier of all threads in the cluster
//   publish_barriers()             after init, and before the block's barrier
//   fence_async_proxy()            orders the thread's stores to shared memory before wgmma's reads
//   acquire_for_wgmma()            after a wait at a Barrier, lets wgmma read what cp.async wrote
//   acquire_for_tma()              after load_acquire, lets TMA read what that made visible
//   write_tensor_map<kSwizzle>(to, scratch, blank, data, dimensions)   a warp writes a TMA
//                                  descriptor, which its block may use after a barrier. Each lane
//                                  brings a word of `blank`.
//   word_at(from, index)           from + index for gather_word, computed here and no sooner
//   gather_word(to, from, wanted)  cp.async of a word, or of zeros, to a shared address
//   fresh_thread()                 block::thread(), read again. What is computed from it is not
//                                  hoisted, and so holds no register through a mainloop.
//   keep_here(value)               what is computed from it stays in this branch
//   add_release(at, value), load_acquire(at)   of an int32_t in global memory, on this device
//   draw(counter)                  an atomic increment, whose result is not awaited until its use
//   elected()                      true in one lane of the warp, always the same
//   tma_load(to, map, corner, barrier, evict_first)   the box at those coordinates; zeros where
//                                  the tensor has none
//   tma_multicast(to, map, corner, barrier)   the same, to both blocks of a cluster of two. Each
//                                  has the bytes at `to`, and counts them on its own `barrier`.
//   bulk_load(to, from, bytes, barrier, evict_first)   a run of whole aligned words, by TMA
//   Swizzled                       rows in shared memory, as wgmma takes them
//   Wgmma<T, kTransposedA, kTransposedB>   a warpgroup's asynchronous MMAs
//     start(acc, a, b, add)          one commit group over 128 bytes of k. m is 64, and n twice a
//                                    thread's accumulators. Warp w has the 16 rows from 16w on, as
//                                    accumulator_at says. Without `add`, acc is overwritten.
//     start_one(acc, a, b, add, mma)   the same with only one of its kMmasPerRow MMAs
//     wait<kPending>(acc)            for all but the latest kPending groups
//   WgmmaOfAnyN<T>                 the same in 16 bits, always adding, with n chosen at run time
//     start(acc, a, b, n)            n is a multiple of 8. a may be in registers, with a fragment
//                                    for each 16 of k, which must stay as it is until the wait.
//     wait<kPending>(), finish(acc)  the latter waits for all
#pragma once

#include "op_kernel/platform/has_hopper.h"

#if defined(__CUDACC__)
#include "op_kernel/platform/nvidia/hopper.h"
#include "op_kernel/platform/nvidia/wgmma.h"
#elif TILEMOE_HAS_HOPPER
#include "op_kernel/platform/cpu/hopper.h"
#include "op_kernel/platform/cpu/wgmma.h"
#endif
