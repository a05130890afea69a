// The tile scheduler that goes expert by expert: which work tile of a GEMM has which number, for a
// block alone or for a cluster of two.
#pragma once

#include "op_kernel/gemm/sm90/chain.h"

namespace tilemoe::gemm {

// Like TileScheduler it goes down a band of row tiles for each tile of columns. But a band never
// spans two experts, so all that read a tile of B do so at the same time.
//
// A cluster's number stands for a row tile by two tiles of columns. Row tiles 2i and 2i + 1 of an
// expert trade halves, so that each number has two row tiles by one B, which is multicast:
//
//                 column 2j   column 2j + 1
//   row tile 0        0             1
//   row tile 1        0             1
//   row tile 2        2             2          an expert's odd last tile shares nothing
//
// By slabs (tiling/gemm/slabs.h), all row tiles of all experts make one band.
template <int32_t kKey>
class RunScheduler {
 public:
  // `rank` is the block's in its cluster.
  __device__ RunScheduler(const KernelArgs& args, const GemmParams& params, int rank)
      : args_(args), params_(params), rank_(rank), row_tiles_(args.tile_count()) {}

  __device__ int count() const { return row_tiles_ * params_.work_per_row_tile; }

  // `await` is as for KernelArgs::run.
  template <class Await>
  __device__ WorkTile at(unsigned index, Await await) const {
    const bool by_slabs = kSlabs && params_.slabs;
    const unsigned quotient = index / (by_slabs ? row_tiles_ : params_.work_per_row_tile);
    const auto number = static_cast<int32_t>(by_slabs ? index - quotient * row_tiles_ : quotient);
    const Run run = args_.run(number, await);
    if (run.rows == 0) return {};
    const unsigned tiles =
        kKey == kHopperTall ? args_.tiles_for(run.rows) : ceil_div(run.rows, kRows);
    const auto [tile, across] = by_slabs
                                    ? Place{number - run.first_tile, static_cast<int32_t>(quotient)}
                                    : place_in(run, tiles, number, index);

    const auto work = [&](int32_t row_tile, int32_t column_tile, bool multicast) {
      const int32_t column = column_tile * params_.work_columns;
      if (column >= params_.desc.n) return WorkTile{};
      const RowTile rows = part_of(run, row_tile, tiles);
      const int32_t link = link_of(params_.links, rows, run.first_tile + row_tile, row_tiles_);
      return WorkTile{rows, column, 0, multicast, link};
    };
    if (!kCanPair || !params_.paired) return work(tile, across, false);
    const bool alone = static_cast<unsigned>(tile | 1) == tiles;
    if (!alone) return work(tile / 2 * 2 + rank_, 2 * across + tile % 2, true);
    if ((2 * across + 1) * params_.tile_columns < params_.desc.n)
      return work(tile, 2 * across + rank_, false);
    // With only one tile of columns left, the second block merely loads its half of B.
    WorkTile last = work(tile, 2 * across, true);
    if (rank_ == 1) last.tile.rows = 0;
    return last;
  }

 private:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kStep = config_of(kKey).row_step();
  static constexpr bool kCanPair = config_of(kKey).clusters;
  static constexpr bool kSlabs = config_of(kKey).slabs;

  using Place = TileScheduler::Place;

  // `number` is index / work_per_row_tile, which is one of the run's `tiles`. The last band is from
  // half to one and a half times as high as the others.
  __device__ Place place_in(const Run& run, unsigned tiles, unsigned number, unsigned index) const {
    constexpr unsigned kBand = 16;
    const unsigned last_top = (greatest(tiles, kBand) - kBand / 2) / kBand * kBand;
    const unsigned top = least((number - run.first_tile) / kBand * kBand, last_top);
    const unsigned height = top == last_top ? tiles - top : kBand;
    const unsigned within = index - (run.first_tile + top) * params_.work_per_row_tile;
    return {static_cast<int32_t>(top + within % height), static_cast<int32_t>(within / height)};
  }

  // Where a tile's time follows its rows, a run is shared out evenly, and leaves no thin last tile.
  __device__ static RowTile part_of(const Run& run, int32_t tile, unsigned tiles) {
    if constexpr (kStep == kRows) return run.part(tile * kRows, kRows);
    const unsigned steps = ceil_div(run.rows, kStep);
    const auto each = static_cast<int32_t>(steps / tiles);
    const auto longer = static_cast<int32_t>(steps % tiles);
    return run.part((tile * each + least(tile, longer)) * kStep,
                    (each + (tile < longer ? 1 : 0)) * kStep);
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const int rank_;
  const int row_tiles_;
};

}  // namespace tilemoe::gemm
