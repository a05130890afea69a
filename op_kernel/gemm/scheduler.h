// A product's work, cut into items.
#pragma once

#include "op_kernel/gemm/args.h"

namespace tilemoe::experts {

// Items that are under way together should share their operands in L2. So they go through a band
// of row tiles for each tile of columns in turn.
class TileScheduler {
 public:
  __device__ TileScheduler(const KernelArgs& args, const GemmParams& params)
      : args_(args), params_(params), tiles_(args.tile_count()) {}

  __device__ int count() const { return tiles_ * params_.work_per_tile; }

  template <class Await = NoWait>
  __device__ WorkTile at(unsigned index, Await await = {}) const {
    constexpr unsigned kBand = 16;
    const unsigned first = index / (kBand * params_.work_per_tile) * kBand;
    const unsigned height = least(kBand, tiles_ - first);
    const unsigned within = index - first * params_.work_per_tile;
    const GemmDesc& desc = params_.desc;
    const auto across = static_cast<int32_t>(within / height);
    return {args_.tile(static_cast<int>(first + within % height), await),
            (across >> desc.split_bits) * params_.tile_columns, across & (desc.splits() - 1)};
  }

 private:
  const KernelArgs args_;
  const GemmParams& params_;
  const int tiles_;
};

// The row of the weights that is a channel of an item. The gates of its columns come first, and
// then their ups. Past the last column, that one is repeated.
__device__ inline int weight_row(const GemmParams& params, const WorkTile& work, int b_row) {
  const GemmDesc& desc = params.desc;
  const int up = b_row >= params.tile_columns ? 1 : 0;
  const int column = least(work.column + b_row - up * params.tile_columns, desc.columns - 1);
  return desc.gate == Gate::kInterleaved ? 2 * column + up : column + up * desc.columns;
}

}  // namespace tilemoe::experts
