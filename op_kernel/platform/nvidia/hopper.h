// The primitives of hopper.h in PTX for sm_90a: mbarrier and TMA. wgmma.h has the rest.
#pragma once

#include "op_kernel/platform/descriptors.h"
#include "op_kernel/platform/matrix.h"

namespace tilemoe::hopper {

// `kAtLaunch` is what every thread starts with.
template <int kCount, int kAtLaunch>
__device__ void keep_registers() {
  if constexpr (kCount < kAtLaunch) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

// By default an arrival releases and a wait acquires, within the block.
class Barrier {
 public:
  __device__ explicit Barrier(uint64_t* word) : at_(shared_address(word)) {}

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at_), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at_) : "memory");
  }

  __device__ void expect(int bytes) const {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(at_), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at_), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(at_) : "memory");
  }

  __device__ void arrive_after_copies_and_stores() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(at_) : "memory");
    arrive();
  }

  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(at_),
        "r"(parity)
        : "memory");
  }

  __device__ void sleep(uint32_t parity) const {
    constexpr uint32_t kPatienceNs = 10'000'000;
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, %2;\n"
        "  @!done bra again; }" ::"r"(at_),
        "r"(parity), "n"(kPatienceNs)
        : "memory");
  }

  __device__ void arrive_in(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, at_))
                 : "memory");
  }

  __device__ void send(int rank, int32_t* to, int32_t value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     in_block(rank, shared_address(to))),
                 "r"(value), "r"(in_block(rank, at_))
                 : "memory");
  }

  __device__ uint32_t address() const { return at_; }

 private:
  __device__ static uint32_t in_block(int rank, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint32_t at_;
};

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The fence above drains the thread's own stores, at up to 4% of a mainloop. Copies need none of
// that, since their mbarrier counts them only once they are complete.
__device__ inline void acquire_for_wgmma() {
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
}

__device__ inline void acquire_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// TMA completes on mbarriers through the async proxy, so their initialisation is fenced for it too.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
}

#define TILEMOE_SET(field, width, operands) \
  "tensormap.replace.tile." field ".shared::cta.b1024." width " [%0], " operands ";\n"

template <int kIndex, int kRank>
__device__ void set_dimensions(uint32_t map, const Dimension (&dimensions)[kRank]) {
  const Dimension& own = dimensions[kIndex];
  asm volatile(TILEMOE_SET("global_dim", "b32", "%1, %2") TILEMOE_SET("box_dim", "b32", "%1, %3")
                   TILEMOE_SET("element_stride", "b32", "%1, %4")::"r"(map),
               "n"(kIndex), "r"(own.size), "r"(own.box), "r"(1)
               : "memory");
  if constexpr (kIndex > 0) {
    asm volatile(TILEMOE_SET("global_stride", "b64", "%1, %2")::"r"(map), "n"(kIndex - 1),
                 "l"(own.stride)
                 : "memory");
  }
  if constexpr (kIndex + 1 < kRank) set_dimensions<kIndex + 1>(map, dimensions);
}

// Planning sees no addresses, so the map is made here and not by the driver. `to` and `scratch`, in
// shared memory, are 128 aligned bytes. A map's bits are opaque, so every field is set by name.
template <Swizzle kSwizzle, int kRank>
__device__ void write_tensor_map(std::byte* to, std::byte* scratch, uint32_t blank,
                                 const std::byte* data, const Dimension (&dimensions)[kRank]) {
  reinterpret_cast<uint32_t*>(scratch)[wave::lane()] = blank;
  wave::sync();
  if (wave::lane() == 0) {
    // clang-format off
    asm volatile(TILEMOE_SET("global_address", "b64", "%1")
                 TILEMOE_SET("rank", "b32", "%2")
                 TILEMOE_SET("elemtype", "b32", "0")  // Bytes.
                 TILEMOE_SET("interleave_layout", "b32", "0")  // None.
                 TILEMOE_SET("swizzle_mode", "b32", "%3")
                 TILEMOE_SET("fill_mode", "b32", "0")  // Zeros past the ends.
                 :: "r"(shared_address(scratch)), "l"(__cvta_generic_to_global(data)),
                    "n"(kRank - 1), "n"(kSwizzle == Swizzle::k128 ? 3 : 0)
                 : "memory");
    // clang-format on
    set_dimensions<0>(shared_address(scratch), dimensions);
  }
#undef TILEMOE_SET
  wave::sync();
  // The empty group makes the assembler finish the acquire before a later copy starts.
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
      "  [%0], [%1], 128;\n"
      "fence.proxy.tensormap::generic.acquire.gpu [%2], 128;\n"
      "cp.async.bulk.commit_group;\n"
      "cp.async.bulk.wait_group.read 0;" ::"l"(__cvta_generic_to_global(to)),
      "r"(shared_address(scratch)), "l"(to)
      : "memory");
  wave::sync();
}

__device__ inline unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

__device__ inline void keep_here(float& value) { asm volatile("" : "+f"(value)); }

// In C++ the compiler would widen each index to a pointer ahead of time, at twice the registers.
__device__ inline const Word* word_at(const Word* from, uint32_t index) {
  const Word* at;
  asm volatile("mad.wide.u32 %0, %2, 16, %1;"
               : "=l"(at)
               : "l"(__cvta_generic_to_global(from)), "r"(index));
  return at;
}

__device__ inline void gather_word(uint32_t to, const Word* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void add_release(int32_t* at, int32_t value) {
  asm volatile("red.release.gpu.add.s32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

__device__ inline int32_t load_acquire(const int32_t* at) {
  int32_t value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

// The assembler would merge a warp's atomicAdds into one, and wait for it to share out the result.
__device__ inline int32_t draw(int32_t* counter) {
  return static_cast<int32_t>(atomicInc(reinterpret_cast<uint32_t*>(counter), INT32_MAX));
}

__device__ inline bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

// One asm statement for each rank. Its operands are the four coordinates, and then `extra`.
// clang-format off
#define TILEMOE_TMA_OF_RANK(rank, coordinates, option, last_operand, constraint, extra)           \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.tile"                        \
               ".mbarrier::complete_tx::bytes" option                                             \
               " [%0], [%1, {" coordinates "}], [%2]" last_operand ";"                            \
               :: "r"(shared_address(to)), "l"(map), "r"(barrier.address()), "r"(corner[0]),      \
                  "r"(corner[1]), "r"(corner[2 % kRank]), "r"(corner[3 % kRank]),                 \
                  constraint(extra)                                                               \
               : "memory")
#define TILEMOE_TMA(...)                                                                          \
  if constexpr (kRank == 2) TILEMOE_TMA_OF_RANK("2d", "%3, %4", __VA_ARGS__);                     \
  if constexpr (kRank == 3) TILEMOE_TMA_OF_RANK("3d", "%3, %4, %5", __VA_ARGS__);                 \
  if constexpr (kRank == 4) TILEMOE_TMA_OF_RANK("4d", "%3, %4, %5, %6", __VA_ARGS__)
// clang-format on

// Without evict_first it gives no L2 policy at all, since even evict_normal is slower than none.
template <int kRank>
__device__ void tma_load(std::byte* to, const std::byte* map, const int (&corner)[kRank],
                         Barrier barrier, bool evict_first) {
  static_assert(kRank >= 2 && kRank <= 4);
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if (evict_first) {
    TILEMOE_TMA(".L2::cache_hint", ", %7", "l", policy);
  } else {
    TILEMOE_TMA("", "", "l", policy);
  }
}

template <int kRank>
__device__ void tma_multicast(std::byte* to, const std::byte* map, const int (&corner)[kRank],
                              Barrier barrier) {
  static_assert(kRank >= 2 && kRank <= 4);
  constexpr uint16_t kBothBlocks = 0b11;
  TILEMOE_TMA(".multicast::cluster", ", %7", "h", kBothBlocks);
}
#undef TILEMOE_TMA
#undef TILEMOE_TMA_OF_RANK

__device__ inline void bulk_load(std::byte* to, const std::byte* from, int bytes, Barrier barrier,
                                 bool evict_first) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define TILEMOE_BULK_LOAD(hint, last_operand)                                           \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
               " [%0], [%1], %2, [%3]" last_operand ";" ::"r"(shared_address(to)),      \
               "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier.address()), \
               "l"(policy)                                                              \
               : "memory")
  if (evict_first) {
    TILEMOE_BULK_LOAD(".L2::cache_hint", ", %4");
  } else {
    TILEMOE_BULK_LOAD("", "");
  }
#undef TILEMOE_BULK_LOAD
}

}  // namespace tilemoe::hopper
