#pragma once

#include <cstdint>

#include "generated/quantize.h"
#include "tiling/arena.h"
#include "tiling/vectors.h"

namespace tilemoe::ops::quantize {

// A thread holds kHeldBytes of x, in vectors of consecutive columns, or with few rows one vector.
// A piece is the columns that a block holds at once.
inline constexpr int32_t kHeldBytes = 64;
inline constexpr int32_t kMaxThreads = 1024;

// kMeasure and kFold run only for a scale per tensor.
enum Stage : int32_t {
  kMeasure,  // Each block finds the largest magnitude in its rows.
  kFold,     // One block makes the scale from those.
  kConvert,
};

struct Tiling {
  int32_t tokens;
  int32_t rows;
  int32_t columns;
  int32_t piece_columns;
  int32_t last_piece;  // The first column of a row's last piece.
  int32_t blocks_per_row;
  int32_t measuring_blocks;
  int64_t experts;
  bool per_route;
  bool wide_ids;
  bool by_pairs;  // Whether aligned rows may take VectorPair's fast path, with one piece a block.
  DType dtype;
  Granularity granularity;
  Region<float> wave_peaks;   // [waves], in shared memory
  Region<float> block_peaks;  // [measuring_blocks], in the workspace
};

}  // namespace tilemoe::ops::quantize
