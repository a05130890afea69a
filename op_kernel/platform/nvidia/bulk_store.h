// The primitives of bulk_store.h in PTX for sm_90a.
#pragma once

#include "op_kernel/platform/nvidia/hopper.h"

namespace tilemoe::hopper {

__device__ inline void bulk_store(std::byte* to, const std::byte* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(to)),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

__device__ inline void commit_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void await_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace tilemoe::hopper
