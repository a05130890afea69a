// Quantising rows to 8 bits. A lane takes a vector, which is eight consecutive columns.
#pragma once

#include <cfloat>

#include "op_kernel/platform/eight_bit.h"
#include "tiling/dtype.h"
#include "tiling/vectors.h"

namespace tilemoe {

template <class Work>
__device__ auto with_eight_bit_type(DType dtype, Work work) {
  if (dtype == DType::kInt8) return work(int8_t{});
  return dtype == DType::kFloat8E4M3Fn ? work(Float8Fn{}) : work(Float8Fnuz{});
}

template <class Work>
__device__ auto with_float_type(DType dtype, Work work) {
  if (dtype == DType::kBFloat16) return work(BFloat16{});
  return dtype == DType::kFloat16 ? work(Half{}) : work(float{});
}

// value / divisor, as the product with the reciprocal and one Newton correction by the remainder.
// That is three instructions, where a division has ten and a call.
__device__ inline float divide(float value, float divisor, float reciprocal) {
  const float estimate = value * reciprocal;
  return fmaf(-fmaf(estimate, divisor, -value), reciprocal, estimate);
}

struct Float32x8 {
  float values[kVector];

  // The largest magnitude (amax), leaving out NaN.
  __device__ float peak() const {
    float peak = 0.0F;
    TILEMOE_UNROLL
    for (const float value : values) peak = fmaxf(peak, fabsf(value));
    return peak;
  }

  __device__ Float32x8 times(const Float32x8& other) const {
    Float32x8 products;
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) products.values[i] = values[i] * other.values[i];
    return products;
  }

  __device__ Float32x8 times(float f) const { return times(Float32x8{{f, f, f, f, f, f, f, f}}); }

  __device__ void add_scaled(float scale, const Float32x8& other) {
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) values[i] = fmaf(scale, other.values[i], values[i]);
  }

  __device__ float dot(const Float32x8& other) const {
    float sum = 0.0F;
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }

  template <class T>
  __device__ uint64_t quantised(float scale) const {
    const float reciprocal = fast_reciprocal(scale);
    float q[kVector];
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) q[i] = divide(values[i], scale, reciprocal);
    return uint64_t{pack_quad<T>(q[4], q[5], q[6], q[7])} << 32 |
           pack_quad<T>(q[0], q[1], q[2], q[3]);
  }

  __device__ uint64_t quantised(DType dtype, float scale) const {
    return with_eight_bit_type(dtype, [&](auto type) { return quantised<decltype(type)>(scale); });
  }
};

// A vector as it lies in memory. Past the end of the row it holds zeros.
template <class T>
struct Stored {
  static constexpr int kPerWord = Floats<T>::kCount;
  Word words[kVector / kPerWord];

  __device__ static bool has_words(const T* row, int columns) {
    return reinterpret_cast<uintptr_t>(row) % sizeof(Word) == 0 && columns % kVector == 0;
  }

  __device__ static Stored by_words(const T* row, int column, int columns) {
    Stored vector{};
    TILEMOE_UNROLL
    for (int w = 0; w < kVector / kPerWord; ++w) {
      if (column < columns) vector.words[w] = reinterpret_cast<const Word*>(row + column)[w];
    }
    return vector;
  }

  // Shifts the elements in, last first: a loop that indexed the registers would put them in memory.
  __device__ static Stored by_elements(const T* row, int column, int columns) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
    Stored vector{};
    for (int at = least(column + kVector, columns) - 1; at >= column; keep_rolled(--at)) {
      uint64_t carry = reinterpret_cast<const Bits*>(row)[at];
      TILEMOE_UNROLL
      for (int i = 0; i < kVector / kPerWord * 4; ++i) {
        uint32_t& part = vector.words[i / 4].parts[i % 4];
        carry |= uint64_t{part} << 8 * sizeof(T);
        part = static_cast<uint32_t>(carry);
        carry >>= 32;
      }
    }
    return vector;
  }

  __device__ float operator[](int j) const {
    return Floats<T>::unpack(words[j / kPerWord]).values[j % kPerWord];
  }

  __device__ Float32x8 floats() const {
    Float32x8 vector;
    TILEMOE_UNROLL
    for (int j = 0; j < kVector; ++j) vector.values[j] = (*this)[j];
    return vector;
  }
};

// The wave's largest magnitude, by an integer maximum: floats that are not negative sort as their
// bits.
__device__ inline float wave_peak(float peak) {
  return bit_cast<float>(wave::max(bit_cast<uint32_t>(peak)));
}

// The largest magnitude in each team of kTeam consecutive lanes.
template <int kTeam>
__device__ float team_peak(float peak) {
  TILEMOE_UNROLL
  for (int distance = 1; distance < kTeam; distance *= 2)
    peak = fmaxf(peak, wave::shuffle(peak, wave::lane() ^ distance));
  return peak;
}

// The scale that maps `peak` to T's largest value. It is never subnormal, so that its reciprocal is
// finite.
template <class T>
__device__ float scale_for(float peak) {
  const float scale = divide(peak, kLargest<T>, 1.0F / kLargest<T>);
  if (peak > FLT_MAX) return peak;
  return peak == 0.0F ? 1.0F : fmaxf(scale, FLT_MIN);
}

__device__ inline float scale_for(float peak, DType dtype) {
  return with_eight_bit_type(dtype, [&](auto type) { return scale_for<decltype(type)>(peak); });
}

// The fast path for rows of whole, aligned words that have a scale for each group: a lane's two
// neighbouring vectors make one word. With no options to jump over, its loop stays in the
// instruction cache.
template <class T>
struct VectorPair {
  static constexpr int kColumns = 2 * kVector;
  Stored<T> stored[2];

  __device__ static VectorPair load(const std::byte* row, int column, int columns) {
    const auto* values = reinterpret_cast<const T*>(row);
    return {{Stored<T>::by_words(values, column, columns),
             Stored<T>::by_words(values + kVector, column, columns)}};
  }

  // The same, from a row that need not be aligned.
  __device__ static VectorPair load_anywhere(const std::byte* row, int column, int columns) {
    const auto* values = reinterpret_cast<const T*>(row);
    if (Stored<T>::has_words(values, columns)) return load(row, column, columns);
    return {{Stored<T>::by_elements(values, column, columns),
             Stored<T>::by_elements(values, column + kVector, columns)}};
  }

  // The largest magnitude in the lane's group of kGroupColumns. A wave collective.
  __device__ float group_peak() const {
    return team_peak<kGroupColumns / kColumns>(
        fmaxf(stored[0].floats().peak(), stored[1].floats().peak()));
  }

  template <class Out>
  __device__ Word quantised(float scale) const {
    const uint64_t halves[] = {stored[0].floats().template quantised<Out>(scale),
                               stored[1].floats().template quantised<Out>(scale)};
    return {{static_cast<uint32_t>(halves[0]), static_cast<uint32_t>(halves[0] >> 32),
             static_cast<uint32_t>(halves[1]), static_cast<uint32_t>(halves[1] >> 32)}};
  }

  // Loads, quantises and stores. A wave collective. A group's first lane calls `note(group,
  // scale)`.
  template <class Out, class Note>
  __device__ static void convert(const std::byte* from, std::byte* to, int column, int columns,
                                 Note note) {
    const VectorPair pair = load(from, column, columns);
    const float scale = scale_for<Out>(pair.group_peak());
    if (column >= columns) return;
    *reinterpret_cast<Word*>(to + column) = pair.template quantised<Out>(scale);
    if (column % kGroupColumns == 0) note(column / kGroupColumns, scale);
  }
};

__device__ inline void write_vector(uint8_t* row, int column, int columns, uint64_t bytes) {
  if (reinterpret_cast<uintptr_t>(row) % kVector == 0 && column + kVector <= columns) {
    *reinterpret_cast<uint64_t*>(row + column) = bytes;
    return;
  }
  TILEMOE_UNROLL
  for (int j = 0; j < kVector; ++j) {
    if (column + j < columns) row[column + j] = static_cast<uint8_t>(bytes >> 8 * j);
  }
}

}  // namespace tilemoe
