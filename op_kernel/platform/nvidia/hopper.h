// The primitives of hopper.h in PTX for sm_90a: mbarrier, TMA and wgmma.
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

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at_), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(at_) : "memory");
  }

  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(at_),
        "r"(parity)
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

// TMA completes on mbarriers through the async proxy, so their initialisation is fenced for it too.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
}

// Planning sees no addresses, so the map is made here and not by the driver. `to` and `scratch`, in
// shared memory, are 128 aligned bytes. A map's bits are opaque, so every field is set by name.
__device__ inline void write_tensor_map(std::byte* to, std::byte* scratch, uint32_t blank,
                                        const Rows& rows) {
  reinterpret_cast<uint32_t*>(scratch)[wave::lane()] = blank;
  wave::sync();
#define TILEMOE_SET(field, width, operands) \
  "tensormap.replace.tile." field ".shared::cta.b1024." width " [%0], " operands ";\n"
  if (wave::lane() == 0) {
    // clang-format off
    asm volatile(TILEMOE_SET("global_address", "b64", "%1")
                 TILEMOE_SET("rank", "b32", "1")  // One less than the dimensions.
                 TILEMOE_SET("box_dim", "b32", "0, %2")
                 TILEMOE_SET("box_dim", "b32", "1, %3")
                 TILEMOE_SET("global_dim", "b32", "0, %4")
                 TILEMOE_SET("global_dim", "b32", "1, %5")
                 TILEMOE_SET("global_stride", "b64", "0, %6")
                 TILEMOE_SET("element_stride", "b32", "0, %7")
                 TILEMOE_SET("element_stride", "b32", "1, %7")
                 TILEMOE_SET("elemtype", "b32", "0")  // Bytes.
                 TILEMOE_SET("interleave_layout", "b32", "0")  // None.
                 TILEMOE_SET("swizzle_mode", "b32", "3")  // 128 bytes.
                 TILEMOE_SET("fill_mode", "b32", "0")  // Zeros past the ends.
                 :: "r"(shared_address(scratch)), "l"(__cvta_generic_to_global(rows.data)),
                    "r"(kRowBytes), "r"(rows.box_rows), "r"(rows.bytes), "r"(rows.count),
                    "l"(rows.pitch), "r"(1)
                 : "memory");
    // clang-format on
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

// In C++ the compiler would widen each index to a pointer ahead of time, at twice the registers.
__device__ inline void gather_word(uint32_t to, const Word* from, uint32_t index, bool wanted) {
  asm volatile(
      "{ .reg .b64 at; mad.wide.u32 at, %2, 16, %1;\n"
      "  cp.async.cg.shared.global [%0], [at], 16, %3; }" ::"r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(index), "r"(wanted ? 16 : 0)
      : "memory");
}

__device__ inline bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

// Without evict_first it gives no L2 policy at all, since even evict_normal is slower than none.
__device__ inline void tma_load(std::byte* to, const std::byte* map, int byte, int row,
                                Barrier barrier, bool evict_first) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#define TILEMOE_TMA_LOAD(hint, last_operand)                                                  \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes" hint \
      " [%0], [%1, {%2, %3}], [%4]" last_operand ";" ::"r"(shared_address(to)),               \
      "l"(map), "r"(byte), "r"(row), "r"(barrier.address()), "l"(policy)                      \
      : "memory")
  if (evict_first) {
    TILEMOE_TMA_LOAD(".L2::cache_hint", ", %5");
  } else {
    TILEMOE_TMA_LOAD("", "");
  }
#undef TILEMOE_TMA_LOAD
}

__device__ inline void tma_multicast(std::byte* to, const std::byte* map, int byte, int row,
                                     Barrier barrier) {
  constexpr uint16_t kBothBlocks = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(map), "r"(byte), "r"(row), "r"(barrier.address()), "h"(kBothBlocks)
      : "memory");
}

// A wgmma in PTX lists every one of its accumulator registers.
// clang-format off
#define TILEMOE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TILEMOE_NAMES_64 TILEMOE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31" \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TILEMOE_NAMES_128 TILEMOE_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106" \
  ", %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117" \
  ", %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TILEMOE_ACC_4(c, s, i) c((s)[i]), c((s)[(i) + 1]), c((s)[(i) + 2]), c((s)[(i) + 3])
#define TILEMOE_ACC_16(c, s, i) TILEMOE_ACC_4(c, s, i), TILEMOE_ACC_4(c, s, (i) + 4), \
  TILEMOE_ACC_4(c, s, (i) + 8), TILEMOE_ACC_4(c, s, (i) + 12)
#define TILEMOE_ACC_64(c, s) TILEMOE_ACC_16(c, s, 0), TILEMOE_ACC_16(c, s, 16), \
  TILEMOE_ACC_16(c, s, 32), TILEMOE_ACC_16(c, s, 48)
#define TILEMOE_ALL_8(c) TILEMOE_ACC_4(c, acc[0], 0), TILEMOE_ACC_4(c, acc[0], 4)
#define TILEMOE_ALL_64(c) TILEMOE_ACC_64(c, acc[0])
#define TILEMOE_ALL_128(c) TILEMOE_ACC_64(c, acc[0]), TILEMOE_ACC_64(c, acc[1])

// In an ending, the two ones are scale-a and scale-b. In 16 bits two flags follow, for a transposed
// A and B.
#define TILEMOE_WGMMA(form, ending, constraint, count, descriptors, flag)                 \
  asm volatile("{ .reg .pred more; setp.ne.b32 more, " flag ", 0;\n"                      \
               "wgmma.mma_async.sync.aligned." form " {" TILEMOE_NAMES_##count "}, "      \
               descriptors ", more" ending "; }"                                          \
               : TILEMOE_ALL_##count(constraint) : "l"(a), "l"(b), "r"(add) : "memory")
#define TILEMOE_WGMMA_16(form, ...)                                                       \
  if constexpr (kTransposedA) {                                                           \
    TILEMOE_WGMMA(form, ", 1, 1, 1, 0", "+f", __VA_ARGS__);                               \
  } else if constexpr (kTransposedB) {                                                    \
    TILEMOE_WGMMA(form, ", 1, 1, 0, 1", "+f", __VA_ARGS__);                               \
  } else {                                                                                \
    TILEMOE_WGMMA(form, ", 1, 1, 0, 0", "+f", __VA_ARGS__);                               \
  }
#define TILEMOE_WGMMA_OF_T(shape, ...)                                                    \
  if constexpr (std::is_same_v<T, BFloat16>) {                                            \
    TILEMOE_WGMMA_16(shape "k16.f32.bf16.bf16", __VA_ARGS__)                              \
  } else if constexpr (std::is_same_v<T, Half>) {                                         \
    TILEMOE_WGMMA_16(shape "k16.f32.f16.f16", __VA_ARGS__)                                \
  } else if constexpr (std::is_same_v<T, Float8Fn>) {                                     \
    TILEMOE_WGMMA(shape "k32.f32.e4m3.e4m3", ", 1, 1", "+f", __VA_ARGS__);                \
  } else {                                                                                \
    static_assert(std::is_same_v<T, int8_t>);                                             \
    TILEMOE_WGMMA(shape "k32.s32.s8.s8", "", "+r", __VA_ARGS__);                          \
  }
// clang-format on

template <class T, bool kTransposedA = false, bool kTransposedB = false>
class Wgmma {
  static_assert(kTransposedA + kTransposedB <= (sizeof(T) == 2 ? 1 : 0));

 public:
  using Accumulator = matrix::AccumulatorOf<T>;

  template <int kParts, int kCount>
  __device__ void start(Accumulator (&acc)[kParts][kCount], Swizzled<kTransposedA> a,
                        Swizzled<kTransposedB> b, bool add) {
    pin(acc);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    TILEMOE_UNROLL
    for (int mma = 0; mma < kMmasPerRow; ++mma) {
      issue(acc, a.describe(mma), b.describe(mma), add || mma > 0 ? 1 : 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kPending, int kParts, int kCount>
  __device__ void wait(Accumulator (&acc)[kParts][kCount]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
    pin(acc);
  }

 private:
  // The compiler may not move a use of the accumulators across this.
  template <int kParts, int kCount>
  __device__ static void pin(Accumulator (&acc)[kParts][kCount]) {
    TILEMOE_UNROLL
    for (int i = 0; i < kParts * kCount; ++i) {
      if constexpr (std::is_same_v<Accumulator, float>) {
        asm volatile("" : "+f"(acc[i / kCount][i % kCount])::"memory");
      } else {
        asm volatile("" : "+r"(acc[i / kCount][i % kCount])::"memory");
      }
    }
  }

  // clang-format off
  __device__ static void issue(Accumulator (&acc)[1][8], uint64_t a, uint64_t b, int add) {
    TILEMOE_WGMMA_OF_T("m64n16", 8, "%8, %9", "%10")
  }

  __device__ static void issue(Accumulator (&acc)[1][64], uint64_t a, uint64_t b, int add) {
    TILEMOE_WGMMA_OF_T("m64n128", 64, "%64, %65", "%66")
  }

  __device__ static void issue(Accumulator (&acc)[2][64], uint64_t a, uint64_t b, int add) {
    TILEMOE_WGMMA_OF_T("m64n256", 128, "%128, %129", "%130")
  }
  // clang-format on
};

#undef TILEMOE_WGMMA_OF_T
#undef TILEMOE_WGMMA_16
#undef TILEMOE_WGMMA
#undef TILEMOE_ALL_128
#undef TILEMOE_ALL_64
#undef TILEMOE_ALL_8
#undef TILEMOE_ACC_64
#undef TILEMOE_ACC_16
#undef TILEMOE_ACC_4
#undef TILEMOE_NAMES_128
#undef TILEMOE_NAMES_64
#undef TILEMOE_NAMES_8

}  // namespace tilemoe::hopper
