// The primitives of platform.h on the CPU twin.
#pragma once

#include <bit>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "op_kernel/platform/cpu/twin.h"
#include "op_kernel/platform/types.h"

#define __device__
#define TILEMOE_UNROLL
#define TILEMOE_IN const
#define TILEMOE_KERNEL(max_threads)

namespace tilemoe {

using std::bit_cast;

inline int count_bits(uint64_t bits) { return std::popcount(bits); }
inline int lowest_bit(uint64_t bits) { return std::countr_zero(bits); }

// These read the scheduler's state, which no barrier of the kernel's orders.
#define TILEMOE_POSITION __attribute__((no_sanitize("thread"))) inline

namespace block {

TILEMOE_POSITION int index() { return twin::position->block; }
TILEMOE_POSITION int count() { return twin::position->blocks; }
TILEMOE_POSITION int thread() { return twin::position->thread; }
TILEMOE_POSITION int threads() { return twin::position->threads; }
TILEMOE_POSITION void* shared_base() { return twin::position->shared; }

inline void sync() { twin::sync_block(true); }
inline bool all(bool predicate) { return twin::sync_block(predicate); }
inline void publish() { sync(); }

}  // namespace block

#undef TILEMOE_POSITION

namespace grid {

using twin::await_previous;
inline void acquire_earlier() {}
inline void outlast_previous() { await_previous(); }
inline void admit_next() {}

}  // namespace grid

namespace wave {

inline constexpr int kSize = twin::kWaveSize;
using Mask = std::conditional_t<kSize == 32, uint32_t, uint64_t>;

inline Mask ballot(bool predicate) { return static_cast<Mask>(twin::ballot(predicate)); }
inline uint32_t shuffle_word(uint32_t value, int from) { return twin::shuffle(value, from); }
inline uint32_t broadcast_word(uint32_t value, int from) { return twin::broadcast(value, from); }
inline Mask match(int32_t value) { return static_cast<Mask>(twin::match(value)); }
inline void sync() { twin::sync_wave(); }
inline void prefetch(const void* /*from*/, int /*bytes*/) {}

}  // namespace wave

template <class T>
T load_acquire(const T* from) {
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

template <class T>
T load_relaxed(const T* from) {
  return __atomic_load_n(from, __ATOMIC_RELAXED);
}

template <class T>
T load_poll(const T* flag) {
  return load_relaxed(flag);
}

// ThreadSanitizer does not model fences, so the flags are read again.
template <class T>
void acquire_polled(const T* flags, int count) {
  for (int i = 0; i < count; ++i) load_acquire(flags + i);
}

template <class T>
void store_release(T* to, std::type_identity_t<T> value) {
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

template <class T>
void store_relaxed(T* to, std::type_identity_t<T> value) {
  __atomic_store_n(to, value, __ATOMIC_RELAXED);
}

inline void store_release_on_device(uint64_t* to, uint64_t value) { store_release(to, value); }
inline void store_after_reads(uint64_t* to, uint64_t value) { store_release(to, value); }

namespace atomic {

inline int32_t add(int32_t* at, int32_t value) {
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}
inline uint32_t bit_or(uint32_t* at, uint32_t value) {
  return __atomic_fetch_or(at, value, __ATOMIC_RELAXED);
}

template <class T>
T exchange(T* at, std::type_identity_t<T> value) {
  return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);
}

}  // namespace atomic

// All bits set are a NaN in either 16-bit dtype.
inline void discard_line(const std::byte* line) {
  std::memset(const_cast<std::byte*>(line), 0xff, kLineBytes);
}

inline float to_float(Half value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = (value.bits & 0x7fffU) << 13;
  if (magnitude >= 0x7c00U << 13) return bit_cast<float>(sign | magnitude | 0x7f800000);
  const float scaled = value.bits & 0x7c00U ? bit_cast<float>(magnitude) * 0x1p112F
                                            : static_cast<float>(value.bits & 0x3ffU) * 0x1p-24F;
  return bit_cast<float>(sign | bit_cast<uint32_t>(scaled));
}

inline uint32_t round_to_half(float value) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7fff;
  if (magnitude >= 65520.0F) return sign | 0x7c00;
  if (magnitude < 0x1p-14F)
    return sign | static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  const uint32_t bits = bit_cast<uint32_t>(magnitude) - (112U << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

template <class T>
uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) return round_to_half(low) | round_to_half(high) << 16;
  return round_to_bfloat16(bit_cast<uint32_t>(low)) | round_to_bfloat16(bit_cast<uint32_t>(high))
                                                          << 16;
}

template <class Index>
void keep_rolled(Index& /*counter*/) {}

template <class T>
T* computed_once(T* pointer) {
  return pointer;
}

template <class T>
const T& reread(const T& argument) {
  return argument;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

template <class T>
T* as_global(T* pointer) {
  return pointer;
}

inline std::byte* global_at(int64_t address) { return reinterpret_cast<std::byte*>(address); }

inline uint64_t clock_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

using twin::relax;

template <class... Arguments>
void call_kernel(void (*kernel)(Arguments...), void** arguments) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    kernel(*static_cast<const Arguments*>(arguments[kIndex])...);
  }(std::index_sequence_for<Arguments...>{});
}

template <auto kKernel>
const void* kernel_entry() {
  const twin::Entry entry = [](void** arguments) { call_kernel(kKernel, arguments); };
  return reinterpret_cast<const void*>(entry);
}

}  // namespace tilemoe
