// The tile scheduler: which work tile of a GEMM has which number.
#pragma once

#include "op_kernel/gemm/args.h"
#include "tiling/gemm/params.h"

namespace tilemoe::gemm {

// Work tiles that run at the same time should share A and B in L2. So the order is swizzled: it
// goes down a band of row tiles for each tile of columns, and then to the next band.
class TileScheduler {
 public:
  static constexpr unsigned kBand = 16;

  __device__ TileScheduler(const KernelArgs& args, const GemmParams& params)
      : args_(args), params_(params), row_tiles_(args.tile_count()) {}

  __device__ int count() const { return row_tiles_ * params_.work_per_row_tile; }

  // `await` is as for KernelArgs::tile.
  template <class Await = NoWait>
  __device__ WorkTile at(unsigned index, Await await = {}) const {
    const GemmDesc& desc = params_.desc;
    const auto [row_tile, across] = place_of(index);
    return {args_.tile(row_tile, await), (across >> desc.split_bits) * params_.work_columns,
            across & (desc.splits() - 1)};
  }

  struct Place {
    int32_t row_tile;
    int32_t across;
  };

  __device__ Place place_of(unsigned index) const {
    const unsigned first = index / (kBand * params_.work_per_row_tile) * kBand;
    const unsigned height = least(unsigned{kBand}, row_tiles_ - first);
    const unsigned within = index - first * params_.work_per_row_tile;
    return {static_cast<int32_t>(first + within % height), static_cast<int32_t>(within / height)};
  }

  __device__ int row_tiles() const { return row_tiles_; }

 private:
  const KernelArgs args_;
  const GemmParams& params_;
  const int row_tiles_;
};

// Blocks go round the XCDs, and each XCD has an L2 of its own. This permutes the numbers below
// `count` so that those which are equal modulo `xcds` become neighbours, in runs of as many work
// tiles as an XCD computes at once.
constexpr unsigned gathered_by_xcd(unsigned index, unsigned count, unsigned xcds) {
  constexpr unsigned kRun = 32;
  const unsigned first = index / (kRun * xcds) * (kRun * xcds);
  const unsigned run = least(kRun, (count - first) / xcds);
  const unsigned within = index - first;
  return within < run * xcds ? first + within % xcds * run + within / xcds : index;
}

// Which of the expert's rows of weights is B row `b_row` of a work tile. The gates of the tile's
// columns come first, and then their ups. Past column n - 1, that one is repeated.
__device__ inline int weight_row(const GemmParams& params, const WorkTile& work, int b_row) {
  const GemmDesc& desc = params.desc;
  const int up = b_row >= params.tile_columns ? 1 : 0;
  const int column = least(work.column + b_row - up * params.tile_columns, desc.n - 1);
  return desc.gate == Gate::kInterleaved ? 2 * column + up : column + up * desc.n;
}

// Which row of the expert's block scales that B row has. The ups start a block of their own.
__device__ inline int scale_row(const GemmParams& params, const WorkTile& work, int b_row,
                                unsigned block_rows) {
  const GemmDesc& desc = params.desc;
  const bool up = desc.gate == Gate::kHalves && b_row >= params.tile_columns;
  const unsigned gap = up ? -desc.n & (block_rows - 1) : 0;
  return static_cast<int>((weight_row(params, work, b_row) + gap) / block_rows);
}

}  // namespace tilemoe::gemm
