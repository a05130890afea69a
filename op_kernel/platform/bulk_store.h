// Hopper's TMA from shared to global memory. Each thread has its own stores.
//
//   bulk_store(to, from, bytes)   starts to copy a run of whole aligned words. Their writers must
//                                 have called fence_async_proxy().
//   commit_bulk_stores()          ends a batch of them
//   await_bulk_stores()           until all batches have read their shared memory. A thread must
//                                 do so before it exits.
#pragma once

#include "op_kernel/platform/hopper.h"

#if defined(__CUDACC__)
#include "op_kernel/platform/nvidia/bulk_store.h"
#elif TILEMOE_HAS_HOPPER
#include "op_kernel/platform/cpu/bulk_store.h"
#endif
