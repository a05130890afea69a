// The primitives of platform.h on NVIDIA, sm_80 and later.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "op_kernel/platform/types.h"

#define TILEMOE_UNROLL _Pragma("unroll")
// Without this, nvcc copies an argument whose address is taken to local memory, and version 13.0
// can then mistake the pointers inside it for local ones.
#define TILEMOE_IN const __grid_constant__
#define TILEMOE_KERNEL(max_threads) __global__ __launch_bounds__(max_threads, 1)

namespace tilemoe {

template <class To, class From>
__device__ inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

__device__ inline int count_bits(uint32_t bits) { return __popc(bits); }
__device__ inline int lowest_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

namespace block {

__device__ inline int index() { return static_cast<int>(blockIdx.x); }
__device__ inline int count() { return static_cast<int>(gridDim.x); }
__device__ inline int thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int threads() { return static_cast<int>(blockDim.x); }

__device__ inline void* shared_base() {
  extern __shared__ Word dynamic_shared[];
  return dynamic_shared;
}

__device__ inline void sync() { __syncthreads(); }
__device__ inline bool all(bool predicate) { return __syncthreads_and(predicate ? 1 : 0) != 0; }

// In PTX's memory model a release is cumulative over all that a barrier has ordered before it.
__device__ inline void publish() { __syncthreads(); }

}  // namespace block

// Programmatic dependent launch. The wait does not hold back a load through the read-only cache, so
// an early kernel uses neither __restrict__ nor __ldg.
namespace grid {

__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Without it a plain load might hit a line that L1 has kept from before those kernels' writes.
__device__ inline void acquire_earlier() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.acquire.gpu;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

// The other blocks make room for those that have yet to start.
__device__ inline void outlast_previous() {
  if (blockIdx.x == 0) await_previous();
}

__device__ inline void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace grid

namespace wave {

inline constexpr int kSize = 32;
using Mask = uint32_t;

__device__ inline Mask ballot(bool predicate) { return __ballot_sync(~0U, predicate ? 1 : 0); }
__device__ inline uint32_t shuffle_word(uint32_t value, int from) {
  return __shfl_sync(~0U, value, from);
}
__device__ inline uint32_t broadcast_word(uint32_t value, int from) {
  return shuffle_word(value, from);
}
__device__ inline Mask match(int32_t value) { return __match_any_sync(~0U, value); }
__device__ inline void sync() { __syncwarp(); }

__device__ inline void prefetch([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % kSize == 0 && bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
                 "r"(bytes));
  }
#endif
}

}  // namespace wave

// Defines load_<order> and store_<order> for 32- and 64-bit integers.
#define TILEMOE_ORDERED_ACCESS(load_order, store_order)                                          \
  template <class T>                                                                             \
  __device__ inline T load_##load_order(const T* from) {                                         \
    T value;                                                                                     \
    if constexpr (sizeof(T) == 8) {                                                              \
      asm volatile("ld." #load_order ".sys.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory"); \
    } else {                                                                                     \
      asm volatile("ld." #load_order ".sys.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory"); \
    }                                                                                            \
    return value;                                                                                \
  }                                                                                              \
  template <class T>                                                                             \
  __device__ inline void store_##store_order(T* to, std::type_identity_t<T> value) {             \
    if constexpr (sizeof(T) == 8) {                                                              \
      asm volatile("st." #store_order ".sys.b64 [%0], %1;" ::"l"(to), "l"(value) : "memory");    \
    } else {                                                                                     \
      asm volatile("st." #store_order ".sys.b32 [%0], %1;" ::"l"(to), "r"(value) : "memory");    \
    }                                                                                            \
  }

TILEMOE_ORDERED_ACCESS(acquire, release)
TILEMOE_ORDERED_ACCESS(relaxed, relaxed)
#undef TILEMOE_ORDERED_ACCESS

// Each poll acquires, which spares the fence after the last.
template <class T>
__device__ inline T load_poll(const T* flag) {
  return load_acquire(flag);
}

__device__ inline void acquire_polled(const void* /*flags*/, int /*count*/) {}

__device__ inline void store_release_on_device(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

// A load whose value has gone into a store is over, so there is nothing for a fence to wait for.
// That is how one GPU works. PTX's memory model does not promise it, so no link may rely on it.
__device__ inline void store_after_reads(uint64_t* to, uint64_t value) { store_relaxed(to, value); }

namespace atomic {

__device__ inline int32_t add(int32_t* at, int32_t value) { return atomicAdd(at, value); }
__device__ inline uint32_t bit_or(uint32_t* at, uint32_t value) { return atomicOr(at, value); }
__device__ inline uint32_t exchange(uint32_t* at, uint32_t value) { return atomicExch(at, value); }

__device__ inline uint64_t exchange(uint64_t* at, uint64_t value) {
  return atomicExch(reinterpret_cast<unsigned long long*>(at), value);
}

}  // namespace atomic

__device__ inline Word load_once(const Word* from) {
  Word word;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.parts[0]), "=r"(word.parts[1]), "=r"(word.parts[2]), "=r"(word.parts[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return word;
}

__device__ inline void store_once(Word* to, Word word) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(word.parts[0]),
               "r"(word.parts[1]), "r"(word.parts[2]), "r"(word.parts[3]),
               "l"(__cvta_generic_to_global(to))
               : "memory");
}

__device__ inline void discard_line(const std::byte* line) {
  asm volatile("discard.global.L2 [%0], %1;" ::"l"(__cvta_generic_to_global(line)), "n"(kLineBytes)
               : "memory");
}

__device__ inline float to_float(Half value) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(value.bits));
  return out;
}

template <class T>
__device__ inline uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The first hides the trip count from the compiler, and the second speaks to the assembler.
template <class Index>
__device__ inline void keep_rolled(Index& counter) {
  if constexpr (sizeof(Index) == 8) {
    asm volatile("" : "+l"(counter));
  } else {
    asm volatile("" : "+r"(counter));
  }
  asm volatile(".pragma \"nounroll\";");
}

template <class T>
__device__ inline T* computed_once(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// An instruction takes a kernel's argument as an operand, so it occupies no register.
template <class T>
__device__ inline const T& reread(const T& argument) {
  return argument;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

template <class T>
__device__ inline T* as_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// It makes no promise, which would rule out null.
__device__ inline std::byte* global_at(int64_t address) {
  return reinterpret_cast<std::byte*>(address);
}

__device__ inline uint64_t clock_ns() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A poll's own round trip to L2 is pause enough.
__device__ inline void relax() {}

template <auto kKernel>
const void* kernel_entry() {
  return reinterpret_cast<const void*>(kKernel);
}

}  // namespace tilemoe
