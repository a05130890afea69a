// How a matrix's numbers are stored: their dtype, their width, and which of them share a scale.
#pragma once

#include <cstdint>

#include "tiling/dtype.h"
#include "tiling/gemm/operand.h"
#include "tiling/vectors.h"

namespace tilemoe::gemm {

// The elements that share one float32 scale. The columns of A and of B run along k.
struct ScaleBlock {
  static constexpr int32_t kWholeRow = 0;

  int32_t rows = 0;  // 0 if there are no scales.
  int32_t columns = kWholeRow;

  constexpr bool operator==(const ScaleBlock&) const = default;
};

inline constexpr ScaleBlock kUnscaled{};
inline constexpr ScaleBlock kScaledByRow{1, ScaleBlock::kWholeRow};
inline constexpr ScaleBlock kScaledByGroup{1, kGroupColumns};
inline constexpr ScaleBlock kScaledByBlock{kGroupColumns, kGroupColumns};

struct Format {
  DType dtype = DType::kFloat32;
  int32_t bits = 32;  // Of an element in memory.
  ScaleBlock scale_block;

  static constexpr Format of(DType dtype, ScaleBlock scale_block = {}) {
    return {dtype, 8 * itemsize(dtype), scale_block};
  }

  constexpr bool scaled() const { return scale_block.rows != 0; }

  // Whether a row has several scales. A GEMM's mainloop must apply those; one for a whole row of B
  // can wait for the epilogue.
  constexpr bool scaled_along_row() const { return scale_block.columns != ScaleBlock::kWholeRow; }

  constexpr int32_t bytes_of(int32_t elements) const { return ceil_div(elements * bits, 8); }
};

struct Matrix {
  Operand values;
  Operand scales;  // Indexed as the values are, with rows and columns counted in scale blocks.
  Format format;

  static Matrix plain(const Operand& values) { return {values, {}, Format::of(values.dtype)}; }

  // With kUnscaled it is plain.
  static Matrix scaled(const Operand& values, const Operand& scales, ScaleBlock block) {
    const Format format = Format::of(values.dtype, block);
    return {values, format.scaled() ? scales : Operand{}, format};
  }
};

}  // namespace tilemoe::gemm
