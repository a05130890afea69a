// Weights that a block asks L2 to fetch, where memory would otherwise be idle.
#pragma once

#include "op_kernel/gemm/scheduler.h"

namespace tilemoe::gemm {

// Some of an expert's bytes, if it has them all. A negative offset counts from its end.
__device__ inline void prefetch(const View& weights, int expert, int64_t offset, int bytes) {
  if (offset < 0) offset += weights.strides.outer;
  const bool aligned = (weights.alignment() | offset) % sizeof(Word) == 0;
  if (aligned && offset >= 0 && offset + bytes <= weights.strides.outer)
    wave::prefetch(weights.at(expert) + offset, bytes);
}

// The start of a block's first tile, while its tensor maps are still being written.
__device__ inline void prefetch_first(const KernelArgs& args, const GemmParams& params,
                                      const WorkTile& work) {
  if (params.hints.first_bytes == 0) return;
  const int64_t offset = int64_t{weight_row(params, work, 0)} * params.row_bytes;
  prefetch(args.view(params.desc.b.values), work.tile.expert, offset, params.hints.first_bytes);
}

// A share of the next GEMM's weights, for the time between this one's last loads and its first.
// They are the final columns of its final row tiles, so its first blocks still load from memory.
__device__ inline void prefetch_next(const KernelArgs& args, const GemmParams& params) {
  const L2Hints& hints = params.hints;
  const int row_tiles = hints.next_bytes > 0 ? args.tile_count() : 0;
  if (row_tiles == 0) return;
  const unsigned band = least(row_tiles, int{TileScheduler::kBand});
  const RowTile tile = args.tile(row_tiles - 1 - static_cast<int>(block::index() % band));
  const int64_t offset = -int64_t{block::index() / band + 1} * hints.next_bytes;
  prefetch(args.view(hints.next_b), tile.expert, offset, hints.next_bytes);
}

}  // namespace tilemoe::gemm
