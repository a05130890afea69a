// Reading and writing a vector, eight neighbouring columns of a row, in a dtype known at run time.
#pragma once

#include "op_kernel/vectors.h"

namespace tilemoe::gemm {

// The lanes that hold the vectors of one group, which shares a scale.
inline constexpr int kGroupLanes = kGroupColumns / kVector;

template <class T>
__device__ Float32x8 read_as(const std::byte* row, int column, int columns) {
  const T* values = reinterpret_cast<const T*>(row);
  const Stored<T> stored = Stored<T>::has_words(values, columns)
                               ? Stored<T>::by_words(values, column, columns)
                               : Stored<T>::by_elements(values, column, columns);
  return stored.floats();
}

// Columns past the end of the row read as zeros.
__device__ inline Float32x8 read_floats(DType dtype, const std::byte* row, int column,
                                        int columns) {
  return with_float_type(dtype,
                         [&](auto type) { return read_as<decltype(type)>(row, column, columns); });
}

// Stores the first `count` elements of a word: with one instruction, if that is all and aligned.
template <class Bits>
__device__ void write_word(Bits* to, int count, const Word& word) {
  constexpr int kPerPart = 4 / sizeof(Bits);
  if (count >= 4 * kPerPart && reinterpret_cast<uintptr_t>(to) % sizeof(Word) == 0) {
    *reinterpret_cast<Word*>(to) = word;
    return;
  }
  TILEMOE_UNROLL
  for (int i = 0; i < 4 * kPerPart; ++i) {
    if (i < count) to[i] = static_cast<Bits>(word.parts[i / kPerPart] >> i % kPerPart * 16);
  }
}

__device__ inline void write_floats(DType dtype, std::byte* row, int column, int columns,
                                    const Float32x8& vector) {
  if (dtype == DType::kFloat32) {
    const auto stored = bit_cast<Stored<float>>(vector);
    uint32_t* to = reinterpret_cast<uint32_t*>(row) + column;
    write_word(to, columns - column, stored.words[0]);
    write_word(to + 4, columns - column - 4, stored.words[1]);
  } else {
    const Word word = dtype == DType::kFloat16 ? bit_cast<Floats<Half>>(vector).pack()
                                               : bit_cast<Floats<BFloat16>>(vector).pack();
    write_word(reinterpret_cast<uint16_t*>(row) + column, columns - column, word);
  }
}

// Quantises a vector by the scale for `peak`, its group's amax. The group's first vector also
// writes the scale.
__device__ inline void write_scaled(DType dtype, std::byte* row, float* scale_at, int column,
                                    int columns, const Float32x8& vector, float peak) {
  if (column >= columns) return;
  const float scale = scale_for(peak, dtype);
  write_vector(reinterpret_cast<uint8_t*>(row), column, columns, vector.quantised(dtype, scale));
  if (scale_at != nullptr && column % kGroupColumns == 0) *scale_at = scale;
}

}  // namespace tilemoe::gemm
