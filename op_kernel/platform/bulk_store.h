// Hopper's way from accumulators to global memory: stmatrix into a box, which TMA then stores. A
// box is kBoxSide × kBoxSide elements of 16 bits in shared memory, under the 128-byte swizzle.
//
//   store_rows<kTransposed>(box, rows)   warp w of a warpgroup writes the 16 rows from 16w on, or
//                                 with kTransposed those columns
//   tma_store(map, corner, box)   starts to copy the box to those coordinates, without what the
//                                 tensor lacks. It is the first to leave L2. A fence_async_proxy()
//                                 must lie between the box's writes and this.
//   await_tma_stores()            until the thread's stores have read their boxes. A thread must do
//                                 so before it exits.
//   bulk_prefetch(from, bytes)    as wave::prefetch, but each lane may have words of its own
#pragma once

#include "op_kernel/platform/hopper.h"

#if defined(__CUDACC__)
#include "op_kernel/platform/nvidia/bulk_store.h"
#elif TILEMOE_HAS_HOPPER
#include "op_kernel/platform/cpu/bulk_store.h"
#endif
