// The vocabulary of kernels. Each platform's device.h supplies these primitives:
//
//   block::index(), count(), thread(), threads(), shared_base()
//   block::sync()      a barrier that orders memory within the block
//   block::all(p)      the same, returning whether p holds in every thread
//   block::publish()   the same, after which one thread's release covers all threads' writes
//   grid::await_previous()   for the stream's previous kernel to end. An early kernel may start
//                      before that, and must touch nothing that it may use until this.
//   grid::acquire_earlier()  lets the thread read, before that wait, what kernels wrote that had
//                      ended when the previous one admitted this one
//   grid::outlast_previous() replaces that wait in a kernel that needs nothing of the previous one,
//                      and only must not end before it. Every thread calls it.
//   grid::admit_next() lets an early kernel start, once every block has called it or ended
//   wave::kSize, Mask, ballot(p), shuffle_word(v, lane), broadcast_word(v, lane), match(v)
//   wave::sync()       orders memory within the wave; the other collectives do not
//   wave::prefetch(p, bytes)   a hint, for whole aligned words that are about to be read
//   load_acquire, store_release, load_relaxed, store_relaxed    at system scope
//   load_poll(flag)    a look at a flag that is awaited. It need not order anything.
//   acquire_polled(flags, count)   turns the thread's last polls of those flags into acquires
//   store_release_on_device   a release of a 64-bit word that only this device will acquire
//   store_after_reads   a release of a 64-bit word that covers only loads, whose values were used,
//                      and that only a stream of this process on this device will acquire
//   atomic::add, bit_or, exchange   relaxed, at device scope, on global or shared integers
//   load_once, store_once   a Word that this multiprocessor will not touch again
//   discard_line(p)    makes kLineBytes of global memory undefined, so L2 need not write them back
//   to_float, pack_pair<T>  16-bit floats, rounding to nearest even
//   clock_ns(), relax()     a spinning thread must call relax()
//   kernel_entry<kernel>(), TILEMOE_KERNEL(max_threads), TILEMOE_UNROLL
//   TILEMOE_IN   goes before the type of each of a kernel's three arguments
//   as_global(p)   promises that a pointer of unknown origin is not to shared memory
//   global_at(address)   a pointer to global memory, or null, from an integer
//   reread(argument)   a kernel's argument, whose fields are loaded here and not held until here
//   computed_once(p)   a pointer that is held in registers, and not derived again at each use
//   keep_rolled(i)   see loops.h
//   bit_cast, count_bits, lowest_bit
//
// Every lane of a wave must reach a wave collective, and every thread of a block a barrier.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "op_kernel/platform/types.h"
#include "tiling/arena.h"

#if defined(__HIP__)
#include "op_kernel/platform/amd/device.h"
#elif defined(__CUDACC__)
#include "op_kernel/platform/nvidia/device.h"
#else
#include "op_kernel/platform/cpu/device.h"
#endif

namespace tilemoe {

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

namespace block {

template <class T>
__device__ inline T* shared(Region<T> region) {
  return region.in(shared_base());
}

}  // namespace block

namespace wave {

__device__ inline int lane() { return block::thread() % kSize; }
__device__ inline int index() { return block::thread() / kSize; }   // In the block.
__device__ inline int count() { return block::threads() / kSize; }  // In the block.

__device__ inline bool any(bool predicate) { return ballot(predicate) != 0; }
__device__ inline bool all(bool predicate) { return ballot(!predicate) == 0; }

// The lowest lane of a mask that is not empty.
__device__ inline int first(Mask mask) { return lowest_bit(mask); }

// Applies `move` to each 32 bits of the value.
template <class T, class Move>
__device__ inline T by_words(T value, Move move) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(move(bit_cast<uint32_t>(value)));
  } else {
    const auto bits = bit_cast<uint64_t>(value);
    const uint64_t low = move(static_cast<uint32_t>(bits));
    const uint64_t high = move(static_cast<uint32_t>(bits >> 32));
    return bit_cast<T>(high << 32 | low);
  }
}

// The value that lane `from` holds.
template <class T>
__device__ inline T shuffle(T value, int from) {
  return by_words(value, [from](uint32_t word) { return shuffle_word(word, from); });
}

// The same, where every lane names the same `from`. The twin checks that.
template <class T>
__device__ inline T broadcast(T value, int from) {
  return by_words(value, [from](uint32_t word) { return broadcast_word(word, from); });
}

// The total, in every lane.
template <class T>
__device__ inline T sum(T value) {
  TILEMOE_UNROLL
  for (int distance = kSize / 2; distance > 0; distance /= 2)
    value += shuffle(value, lane() ^ distance);
  return value;
}

// The total of this lane and those below it.
template <class T>
__device__ inline T inclusive_sum(T value) {
  TILEMOE_UNROLL
  for (int distance = 1; distance < kSize; distance *= 2) {
    const T below = shuffle(value, (lane() - distance) & (kSize - 1));
    if (lane() >= distance) value += below;
  }
  return value;
}

}  // namespace wave

namespace grid {

__device__ inline int thread() { return block::index() * block::threads() + block::thread(); }
__device__ inline int threads() { return block::count() * block::threads(); }

// Waves are numbered across blocks first, so that a few items spread over many multiprocessors.
__device__ inline int wave() { return wave::index() * block::count() + block::index(); }
__device__ inline int waves() { return block::count() * wave::count(); }

// Waits for the previous kernel, and lets the next start and wait beside this one.
__device__ inline void take_turn() {
  await_previous();
  admit_next();
}

}  // namespace grid

// For a function that lets its caller wait at the last moment, if the caller has waited already.
struct NoWait {
  __device__ void operator()() const {}
};

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

template <class T>
__device__ inline T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(pack_pair<T>(value, 0.0F))};
  }
}

// The elements of type T in a Unit, which is a Word or one T, as floats.
template <class T, class Unit = Word>
struct Floats {
  static constexpr int kCount = std::is_same_v<Unit, T> ? 1 : sizeof(Word) / sizeof(T);
  float values[kCount];

  __device__ static Floats unpack(Unit unit) {
    Floats out;
    TILEMOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kCount == 1) {
        out.values[i] = to_float(unit);
      } else if constexpr (sizeof(T) == 4) {
        out.values[i] = bit_cast<float>(unit.parts[i]);
      } else {
        out.values[i] = to_float(T{static_cast<uint16_t>(unit.parts[i / 2] >> (i % 2 * 16))});
      }
    }
    return out;
  }

  // One rounding an element on every platform.
  __device__ void add_scaled(float scale, const Floats& other) {
    TILEMOE_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = fmaf(scale, other.values[i], values[i]);
  }

  __device__ Unit pack() const {
    if constexpr (kCount == 1) {
      return from_float<T>(values[0]);
    } else {
      Word word;
      TILEMOE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(T) == 4) {
          word.parts[i] = bit_cast<uint32_t>(values[i]);
        } else {
          word.parts[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
        }
      }
      return word;
    }
  }
};

// Units narrower than a Word take no cache hint.
template <class T>
__device__ inline T load_once(const T* from) {
  return *from;
}

template <class T>
__device__ inline void store_once(T* to, T value) {
  *to = value;
}

}  // namespace tilemoe
