// The primitives of bulk_store.h in PTX for sm_90a.
#pragma once

#include "op_kernel/platform/nvidia/hopper.h"

namespace tilemoe::hopper {

// Each eight lanes give the addresses of the rows of one 8 × 8 matrix.
template <bool kTransposed>
__device__ void store_rows(std::byte* box, const BoxRows& rows) {
  const unsigned thread = fresh_thread() % kWarpgroupThreads;
  const unsigned line = thread % 8;
  const unsigned down = thread / wave::kSize * 2 + thread / 8 % 2;
#define TILEMOE_STMATRIX(option)                                                      \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" option                                 \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(box) + at), \
               "r"(parts[0]), "r"(parts[1]), "r"(parts[2]), "r"(parts[3])             \
               : "memory")
  TILEMOE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto& parts = rows.fragments[i].parts;
    const unsigned across = 2 * i + thread / 16 % 2;
    const unsigned at = (8 * (kTransposed ? across : down) + line) * kRowBytes +
                        ((kTransposed ? down : across) ^ line) * sizeof(Word);
    if constexpr (kTransposed) {
      TILEMOE_STMATRIX(".trans");
    } else {
      TILEMOE_STMATRIX("");
    }
  }
#undef TILEMOE_STMATRIX
}

__device__ inline void tma_store(const std::byte* map, const int (&corner)[3],
                                 const std::byte* box) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group.L2::cache_hint [%0, {%1, %2, "
      "%3}], [%4], %5;\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(shared_address(box)), "l"(policy)
      : "memory");
}

__device__ inline void bulk_prefetch(const std::byte* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
               "r"(bytes));
}

__device__ inline void await_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace tilemoe::hopper
