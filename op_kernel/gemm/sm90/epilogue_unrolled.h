// The usual epilogues of the tiles of 160 routes. They are unrolled, so that one route's stores
// overlap the next one's arithmetic, which saves 2 µs a tile over PairEpilogue's loop. Keeping rows
// for the next tile's wgmmas, as DeferredRows does, is slower here.
#pragma once

#include <array>

#include "op_kernel/gemm/activation.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/pair_layout.h"

namespace tilemoe::gemm {

// T is the dtype that was multiplied.
template <int32_t kKey, class T>
class UnrolledEpilogue : PairLayout<kKey> {
  using Layout = PairLayout<kKey>;
  using Layout::accumulator, typename Layout::Accumulators;
  static_assert(Layout::kM == 2);

 public:
  __device__ UnrolledEpilogue(const GemmParams& params, const EpilogueParams& loaded,
                              const WorkTile& work, const Accumulators& acc)
      : activation_(params.desc.activation),
        loaded_(loaded),
        acc_(acc),
        column_(work.column + Layout::column(params.desc.gate)),
        rows_(uniform(column_ < params.desc.n ? work.tile.rows : 0)) {}

  // D must be as PairEpilogue::stores_whole asks. The function tells the gate, as GemmDesc::has_usual_activation() pairs them.
  __device__ void store() const {
    if (activation_.function == Function::kNone) {
      store_pairs([](const Values& own) { return own; });
    } else if (activation_.function == Function::kSilu) {
      store_pairs([](const Values& own) {
        return std::array{silu(own[0]) * own[2], silu(own[1]) * own[3]};
      });
    } else if (activation_.function == Function::kClampedSwiglu) {
      store_pairs([&](const Values& own) {
        return std::array{clamped_swiglu(activation_, own[0], own[1]),
                          clamped_swiglu(activation_, own[2], own[3])};
      });
    } else {
      store_pairs([](const Values& own) {
        return Values{relu2(own[0]), relu2(own[1]), relu2(own[2]), relu2(own[3])};
      });
    }
  }

  // With no activation, and for a D of any alignment.
  __device__ void store_float32() const {
    each_route<uint32_t>([&](uint32_t* out, const Values& own) {
      if (out != nullptr) write_word(out + column_, 4, bit_cast<Word>(own));
    });
  }

 private:
  using Values = std::array<float, 4>;  // A lane's B rows, for one route.

  // `columns_of(values)` gives the lane's two or four columns of a route.
  template <class Columns>
  __device__ void store_pairs(Columns columns_of) const {
    each_route<T>([&](T* out, const Values& own) {
      const auto columns = columns_of(own);
      const auto write = [&]<class Unit>(Unit unit) {
        if (out != nullptr) *reinterpret_cast<Unit*>(out + column_) = unit;
      };
      const uint32_t first = pack_pair<T>(columns[0], columns[1]);
      if constexpr (sizeof(columns) == sizeof(Values)) {
        write(bit_cast<uint64_t>(std::array{first, pack_pair<T>(columns[2], columns[3])}));
      } else {
        write(first);
      }
    });
  }

  // Calls `use(row of D or null, values)` for each of the lane's routes.
  template <class Element, class Use>
  __device__ void each_route(Use use) const {
    constexpr int kStep = 16;
    constexpr int kRoutes = kStep / 4;  // A lane's, in a step.
    const int lane = static_cast<int>(hopper::fresh_thread() % wave::kSize);
    TILEMOE_UNROLL
    for (int row = 0; row < Pipeline<kKey>::kRows; row += kStep) {
      if (row >= rows_) break;
      std::byte* outs[kRoutes];
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i)
        outs[i] = loaded_.row(row + matrix::accumulator_at(lane, accumulator(i, 0)).column).values;
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i) {
        const auto at = [&](int m, int second) { return acc_[m][accumulator(row / 4 + i, second)]; };
        use(reinterpret_cast<Element*>(as_global(outs[i])),
            Values{at(0, 0), at(0, 1), at(1, 0), at(1, 1)});
      }
    }
  }

  const Activation& activation_;
  const EpilogueParams& loaded_;
  const Accumulators& acc_;
  const int column_;  // The lane's first.
  const int rows_;    // None if D lacks the warp's columns. It has all of them or none.
};

}  // namespace tilemoe::gemm
