// How consumers share a tile's B rows when those are on wgmma's m side, and the routes on its n.
#pragma once

#include <array>

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

// A warpgroup has kM wgmmas of 64 B rows. In each, a lane has one pair of neighbouring B rows, by
// two of every eight routes: accumulator i is of the pair's row i / 2 % 2, and of route
// matrix::column(i). Its results then lie side by side in D, and need no transpose.
template <int32_t kKey>
struct PairLayout {
  static constexpr int kM = config_of(kKey).wave_tile.b_rows / matrix::kRows;
  static constexpr int kAccumulators = Pipeline<kKey>::kRows / 2;
  static constexpr int kRowStep = config_of(kKey).row_step();
  static constexpr int kPairs = Pipeline<kKey>::kBRows / 2;

  using Accumulators = float[kM][kAccumulators];
  using Factors = float[kM][2];

  // That of the lane's route of that number, and of a pair's first or second row.
  static constexpr int accumulator(int route, int second) {
    return route / 2 * 4 + 2 * second + route % 2;
  }

  // Four lanes share their B rows. This is their number in the block.
  __device__ static int quad() { return static_cast<int>(hopper::fresh_thread() / 4); }

  // Which of the tile's pairs a quad has. If gates and ups are in halves and it has only one, the
  // warp's lower half takes gates, and its upper half their ups.
  __device__ static int pair(Gate gate, int m, int own = quad()) {
    if (gate != Gate::kHalves) return own * kM + m;
    return kM == 2 ? m * kPairs / 2 + own : own / 4 % 2 * kPairs / 2 + own / 8 * 4 + own % 4;
  }

  // A pair's first or second B row, counting the gates first.
  __device__ static int b_row(Gate gate, int pair, int second) {
    return gate == Gate::kInterleaved ? second * kPairs + pair : 2 * pair + second;
  }

  // The same for a row of plain weights, by its place among a stage's; see tma.h.
  __device__ static int b_row_at(Gate gate, int place) {
    const int own = place % kPairs / matrix::kRows * 8 + place % 8;
    return b_row(gate, pair(gate, place / kPairs, own), place / 8 % 2);
  }

  // The first of the lane's columns in the work tile.
  __device__ static int column(Gate gate) {
    const int own = quad();
    if (gate == Gate::kNone) return 2 * kM * own;
    return gate == Gate::kHalves && kM == 1 ? own / 8 * 8 + own % 4 * 2 + own / 4 % 2 : kM * own;
  }

  // With gates and ups in halves, those of the lane's column i, from its B rows for one route. The
  // whole warp calls it.
  template <class Values>
  __device__ static std::array<float, 2> gate_and_up(const Values& own, int i, int lane) {
    if constexpr (kM == 2) {
      return {own[i], own[2 + i]};
    } else {
      const bool upper = lane >= wave::kSize / 2;
      const float other = wave::shuffle(upper ? own[0] : own[1], lane ^ wave::kSize / 2);
      return {upper ? other : own[0], upper ? own[1] : other};
    }
  }

  // Whether the second warpgroup has any of a work tile's columns.
  __device__ static bool needs_both(const GemmParams& params, const WorkTile& work) {
    return 2 * uniform(params.desc.n - work.column) > params.tile_columns;
  }
};

}  // namespace tilemoe::gemm
