// The primitives of platform.h on AMD CDNA, where a wave has 64 lanes.
// Compiler builtins stand in for HIP's wrappers, whose form varies between ROCm 5, 6 and 7.
//
// Releases. A block's waves share a compute unit and so an L2, but each XCD has an L2 of its own,
// which neither the other XCDs nor the peers see into. `buffer_wbl2` writes back all of that L2,
// whichever wave's stores lie in it. A store is only known to have got there once its own wave has
// waited for vmcnt(0), and a barrier does not wait for that. So in block::publish() every wave
// drains its accesses, and after the barrier the releasing wave alone writes back, waits for the
// write-back, and stores the flag. That last wait is explicit: clang 19 to 22 drop theirs wherever
// they see no access in flight, and the flag can then pass the data.
//
// Acquires. An acquire is `buffer_inv`, which also costs the other blocks on the XCD their cached
// lines. A relaxed load at system scope goes past the caches anyway, so polls are relaxed and one
// fence follows the last.
//
// The sequences are those of "Memory Model GFX90A" and "GFX942" in LLVM's AMDGPUUsage.
// tests/python/builds/test_amd_code.py holds the compiled kernels to them.
#pragma once

#include <hip/hip_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "op_kernel/platform/types.h"

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__GFX9__)
#error "tilemoe's AMD kernels are for CDNA (gfx9) chips"
#endif

#define TILEMOE_UNROLL _Pragma("unroll")
#define TILEMOE_IN const
#define TILEMOE_KERNEL(max_threads) __global__ __launch_bounds__(max_threads)

namespace tilemoe {

template <class To, class From>
__device__ inline To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

__device__ inline int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }
__device__ inline int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }

// Waits for this wave's loads, stores and write-backs.
__device__ inline void drain() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }

namespace block {

__device__ inline int index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
__device__ inline int thread() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
__device__ inline int threads() { return __builtin_amdgcn_workgroup_size_x(); }

// The first hidden argument. The grid's size in threads lies in the dispatch packet, which is in
// uncached host memory.
__device__ inline int count() {
  return *(const __attribute__((address_space(4))) int*)__builtin_amdgcn_implicitarg_ptr();
}

__device__ inline void* shared_base() {
  extern __shared__ Word dynamic_shared[];
  return dynamic_shared;
}

__device__ inline void sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ inline bool all(bool predicate) {
  __shared__ bool unanimous;
  sync();  // An earlier vote has been read.
  if (thread() == 0) unanimous = true;
  sync();
  if (!predicate) unanimous = false;
  sync();
  return unanimous;
}

__device__ inline void publish() {
  drain();
  sync();
}

}  // namespace block

// No kernel starts early.
namespace grid {

__device__ inline void await_previous() {}
__device__ inline void acquire_earlier() {}
__device__ inline void outlast_previous() {}
__device__ inline void admit_next() {}

}  // namespace grid

namespace wave {

inline constexpr int kSize = 64;
using Mask = uint64_t;

__device__ inline Mask ballot(bool predicate) { return __ballot(predicate ? 1 : 0); }

__device__ inline uint32_t shuffle_word(uint32_t value, int from) {
  return __builtin_amdgcn_ds_bpermute(from * 4, static_cast<int>(value));
}

// The result is in a scalar register, and there is no trip through LDS to wait for.
__device__ inline uint32_t broadcast_word(uint32_t value, int from) {
  return __builtin_amdgcn_readlane(static_cast<int>(value), from);
}

// One pass for each distinct value.
__device__ inline Mask match(int32_t value) {
  Mask mine = 0;
  for (Mask left = ~Mask{0}; left != 0;) {
    const bool same = value == __builtin_amdgcn_readlane(value, lowest_bit(left));
    const Mask group = ballot(same);
    if (same) mine = group;
    left &= ~group;
  }
  return mine;
}

__device__ inline void sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// CDNA has no prefetch instruction.
__device__ inline void prefetch(const void* /*from*/, int /*bytes*/) {}

}  // namespace wave

template <class T>
__device__ inline T load_acquire(const T* from) {
  return __hip_atomic_load(from, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

template <class T>
__device__ inline T load_relaxed(const T* from) {
  return __hip_atomic_load(from, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

template <class T>
__device__ inline T load_poll(const T* flag) {
  return load_relaxed(flag);
}

__device__ inline void acquire_polled(const void* /*flags*/, int /*count*/) {
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

template <class T>
__device__ inline void store_relaxed(T* to, std::type_identity_t<T> value) {
  __hip_atomic_store(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

template <class T>
__device__ inline void store_release(T* to, std::type_identity_t<T> value) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  drain();
  store_relaxed(to, value);
}

__device__ inline void store_release_on_device(uint64_t* to, uint64_t value) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  drain();
  store_relaxed(to, value);
}

// Loads leave nothing to write back.
__device__ inline void store_after_reads(uint64_t* to, uint64_t value) {
  drain();
  store_relaxed(to, value);
}

namespace atomic {

__device__ inline int32_t add(int32_t* at, int32_t value) {
  return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ inline uint32_t bit_or(uint32_t* at, uint32_t value) {
  return __hip_atomic_fetch_or(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T>
__device__ inline T exchange(T* at, std::type_identity_t<T> value) {
  return __hip_atomic_exchange(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

}  // namespace atomic

using NativeWord = uint32_t __attribute__((ext_vector_type(4)));

// Were a word's parts used one by one, clang would copy them out as soon as it has asked for them.
__device__ inline void keep_whole(NativeWord& word) { asm volatile("" : "+v"(word)); }

__device__ inline Word load_once(const Word* from) {
  return bit_cast<Word>(__builtin_nontemporal_load(reinterpret_cast<const NativeWord*>(from)));
}

__device__ inline void store_once(Word* to, Word word) {
  __builtin_nontemporal_store(bit_cast<NativeWord>(word), reinterpret_cast<NativeWord*>(to));
}

// CDNA has no such instruction.
__device__ inline void discard_line(const std::byte* /*line*/) {}

__device__ inline float to_float(Half value) { return bit_cast<_Float16>(value.bits); }

template <class T>
__device__ inline uint32_t pack_pair(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    if constexpr (std::is_same_v<T, Half>) return bit_cast<uint16_t>(static_cast<_Float16>(value));
#if defined(__gfx950__)
    return bit_cast<uint16_t>(static_cast<__bf16>(value));
#else
    return round_to_bfloat16(bit_cast<uint32_t>(value));
#endif
  };
  return round(low) | round(high) << 16;
}

// Clang does not unroll a loop of unknown length here.
template <class Index>
__device__ inline void keep_rolled(Index& /*counter*/) {}

template <class T>
__device__ inline T* computed_once(T* pointer) {
  return pointer;
}

// Clang loads each field of an argument ahead of all loops, and then runs out of scalar registers.
// It cannot do so through an index that it does not know.
template <class T>
__device__ inline const T& reread(const T& argument) {
  unsigned zero = 0;
  asm volatile("" : "+s"(zero));
  return (&argument)[zero];
}

// A `flat_` access counts as LDS traffic too, so every wait for LDS would wait for it. The cast
// goes by way of an integer, since a cast there and back between address spaces folds away.
template <class T>
__device__ inline T* as_global(T* pointer) {
  return (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<uintptr_t>(pointer);
}

__device__ inline std::byte* global_at(int64_t address) {
  return as_global(reinterpret_cast<std::byte*>(address));
}

// The real-time counter runs at 25 MHz up to gfx90a and at 100 MHz from gfx940.
__device__ inline uint64_t clock_ns() {
#if defined(__gfx908__) || defined(__gfx90a__)
  return __builtin_amdgcn_s_memrealtime() * 40;
#else
  return __builtin_amdgcn_s_memrealtime() * 10;
#endif
}

__device__ inline void relax() { __builtin_amdgcn_s_sleep(1); }

template <auto kKernel>
const void* kernel_entry() {
  return reinterpret_cast<const void*>(kKernel);
}

}  // namespace tilemoe
