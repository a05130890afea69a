#pragma once

#include <cstdint>

#include "generated/quantize.h"
#include "tiling/arena.h"
#include "tiling/vectors.h"

namespace tilemoe::ops::quantize {

// A thread holds kHeldBytes of x, in vectors of consecutive columns, or with few rows one vector.
// What a block holds is a piece.
inline constexpr int32_t kHeldBytes = 64;
inline constexpr int32_t kMaxThreads = 1024;

// The first two are for a scale per tensor.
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
  int32_t last_piece;  // Its first column.
  int32_t blocks_per_row;
  int32_t measuring_blocks;
  int64_t experts;
  bool per_route;
  bool wide_ids;
  bool by_pairs;  // Whether aligned rows may take the short way, with one piece a block.
  DType dtype;
  Granularity granularity;
  Region<float> wave_peaks;   // [waves], in shared memory
  Region<float> block_peaks;  // [measuring_blocks], in the workspace
};

}  // namespace tilemoe::ops::quantize
