// The tall consumers' usual epilogues. They are unrolled, so that one route's stores overlap the
// next one's arithmetic, and take a third of the time of PairEpilogue's loop.
#pragma once

#include <array>

#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/pair_layout.h"

namespace tilemoe::gemm {

// A lane's four columns of one route, in 16 bits.
template <class T>
__device__ uint64_t pack_columns(const std::array<float, 4>& values) {
  return bit_cast<uint64_t>(
      std::array{pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3])});
}

// A tile's first rows of D, which wait in registers for the next tile's first wgmmas, as
// DeferredRows do. There is room for kPieces of a warp's size, and lane i has the address of each
// one's row i.
class DeferredPairs : PairLayout<kHopperTall> {
 public:
  static constexpr int kPieces = 3;
  static constexpr int kRows = kPieces * wave::kSize;

  // `values_of(route)` is for each of the lane's routes. `column` is the warp's first.
  template <class Values>
  __device__ void take(const EpilogueParams& loaded, int column, Values values_of) {
    TILEMOE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      auto* row = reinterpret_cast<uint16_t*>(loaded.row(piece * wave::kSize + lane()).values);
      rows_[piece] = row == nullptr ? row : row + column;
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i) values_[piece][i] = values_of(piece * kRoutes + i);
    }
    waiting_ = true;
  }

  // It can store each piece only once, and the last ends the wait.
  __device__ void store(int wanted) {
    if (!waiting_) return;
    TILEMOE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece != wanted) continue;
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i) {
        uint16_t* row =
            wave::shuffle(rows_[piece], matrix::accumulator_at(lane(), accumulator(i, 0)).column);
        if (row != nullptr) reinterpret_cast<uint64_t*>(as_global(row))[lane() / 4] = values_[piece][i];
      }
    }
    waiting_ = wanted + 1 < kPieces;
  }

  __device__ void drop() { waiting_ = false; }

  __device__ void flush() {
    for (const int piece : one_by_one(kPieces)) store(piece);
  }

 private:
  static constexpr int kRoutes = wave::kSize / 4;  // A lane's, in a piece.

  __device__ static int lane() { return static_cast<int>(hopper::fresh_thread() % wave::kSize); }

  bool waiting_ = false;
  uint16_t* rows_[kPieces] = {};
  uint64_t values_[kPieces][kRoutes] = {};
};

// A D in 16 bits must be aligned, as PairEpilogue::stores_whole says.
template <class T>
class TallEpilogue : PairLayout<kHopperTall> {
 public:
  __device__ TallEpilogue(const GemmParams& params, const EpilogueParams& loaded,
                          const WorkTile& work, const Accumulators& acc)
      : loaded_(loaded),
        acc_(acc),
        rows_(uniform(work.tile.rows)),
        column_(work.column + column(params.desc.gate)),
        inside_(uniform(column_) < params.desc.n) {}

  // For gates and ups in halves.
  template <class Act>
  __device__ void store_gated(Act act) const {
    each_route<T>(0, [&](T* out, const std::array<float, 4>& own) {
      const uint32_t pair = pack_pair<T>(act(own[0]) * own[2], act(own[1]) * own[3]);
      if (out != nullptr) *reinterpret_cast<uint32_t*>(out + column_) = pair;
    });
  }

  template <class Act>
  __device__ void store_ungated(Act act, DeferredPairs& deferred) const {
    const auto packed = [&](const std::array<float, 4>& own) {
      return pack_columns<T>({act(own[0]), act(own[1]), act(own[2]), act(own[3])});
    };
    each_route<T>(DeferredPairs::kRows, [&](T* out, const std::array<float, 4>& own) {
      const uint64_t columns = packed(own);
      if (out != nullptr) *reinterpret_cast<uint64_t*>(out + column_) = columns;
    });
    deferred.take(loaded_, uniform(column_), [&](int route) { return packed(values_of(route)); });
    if (!inside_) deferred.drop();
  }

  __device__ void store_float32() const {
    each_route<uint32_t>(0, [&](uint32_t* out, const std::array<float, 4>& own) {
      if (out != nullptr) write_word(out + column_, 4, bit_cast<Word>(own));
    });
  }

 private:
  __device__ std::array<float, 4> values_of(int route) const {
    const auto at = [&](int m, int second) { return acc_[m][accumulator(route, second)]; };
    return {at(0, 0), at(0, 1), at(1, 0), at(1, 1)};
  }

  // Calls `use(row of D or null, values)` for the lane's routes from row `first` on.
  template <class Element, class Use>
  __device__ void each_route(int first, Use use) const {
    constexpr int kStep = 16;
    constexpr int kRoutes = kStep / 4;
    const int lane = static_cast<int>(hopper::fresh_thread() % wave::kSize);
    TILEMOE_UNROLL
    for (int row = first; row < Pipeline<kHopperTall>::kRows; row += kStep) {
      if (row >= rows_ || !inside_) break;
      std::byte* outs[kRoutes];
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i)
        outs[i] = loaded_.row(row + matrix::accumulator_at(lane, accumulator(i, 0)).column).values;
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i)
        use(reinterpret_cast<Element*>(as_global(outs[i])), values_of(row / 4 + i));
    }
  }

  const EpilogueParams& loaded_;
  const Accumulators& acc_;
  const int rows_;
  const int column_;   // The lane's first.
  const bool inside_;  // Whether D has the warp's columns. It has all or none.
};

}  // namespace tilemoe::gemm
