// The usual epilogues for accumulators in a PairLayout. They are unrolled, so that one route's
// stores overlap the next one's arithmetic, which saves a large tile 2 µs over PairEpilogue's loop.
//
// Two things make it slower: more activations, whose code crowds the instruction cache even if it
// does not run; and keeping rows for the next tile's wgmmas, as DeferredRows does.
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
  using Layout::kM, Layout::accumulator, typename Layout::Accumulators;

 public:
  __device__ UnrolledEpilogue(const GemmParams& params, const EpilogueParams& loaded,
                              const WorkTile& work, const Accumulators& acc)
      : activation_(params.desc.activation),
        loaded_(loaded),
        acc_(acc),
        column_(work.column + Layout::column(params.desc.gate)),
        rows_(uniform(column_ < params.desc.n ? work.tile.rows : 0)) {}

  // D must be as PairEpilogue::stores_whole asks. The function tells the gate, as
  // GemmDesc::has_usual_activation() pairs them.
  __device__ void store() const {
    if (activation_.function == Function::kNone) {
      store_columns<2 * kM>([](const Values& own, int i) { return own[i]; });
    } else if (activation_.function == Function::kSilu) {
      store_columns<kM>([&](const Values& own, int i) {
        const auto [gate, up] = Layout::gate_and_up(own, i, lane_);
        return silu(gate) * up;
      });
    } else if (activation_.function == Function::kClampedSwiglu) {
      store_columns<kM>([&](const Values& own, int i) {
        return clamped_swiglu(activation_, own[2 * i], own[2 * i + 1]);
      });
    } else {
      store_columns<2 * kM>([](const Values& own, int i) { return relu2(own[i]); });
    }
  }

  // With no activation, and for a D of any alignment.
  __device__ void store_float32() const {
    each_route<uint32_t>([&](uint32_t* out, const Values& own) {
      if (out != nullptr) write_word(out + column_, 4, bit_cast<Word>(own));
    });
  }

 private:
  using Values = std::array<float, 2 * kM>;  // A lane's B rows, for one route.

  // `column(values, i)` gives each of the lane's kCount columns of a route.
  template <int kCount, class Column>
  __device__ void store_columns(Column column) const {
    each_route<T>([&](T* out, const Values& own) {
      const auto write = [&]<class Unit>(Unit unit) {
        if (out != nullptr) *reinterpret_cast<Unit*>(out + column_) = unit;
      };
      const auto pair = [&](int i) { return pack_pair<T>(column(own, i), column(own, i + 1)); };
      if constexpr (kCount == 1) write(static_cast<uint16_t>(pack_pair<T>(column(own, 0), 0)));
      if constexpr (kCount == 2) write(pair(0));
      if constexpr (kCount == 4) write(bit_cast<uint64_t>(std::array{pair(0), pair(2)}));
    });
  }

  // Calls `use(row of D or null, values)` for each of the lane's routes.
  template <class Element, class Use>
  __device__ void each_route(Use use) const {
    constexpr int kStep = least(Pipeline<kKey>::kRows, 16);
    constexpr int kRoutes = kStep / 4;  // A lane's, in a step.
    TILEMOE_UNROLL
    for (int row = 0; row < Pipeline<kKey>::kRows; row += kStep) {
      if (row >= rows_) break;
      std::byte* outs[kRoutes];
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i)
        outs[i] = loaded_.row(row + matrix::accumulator_at(lane_, accumulator(i, 0)).column).values;
      TILEMOE_UNROLL
      for (int i = 0; i < kRoutes; ++i) {
        Values own;
        TILEMOE_UNROLL
        for (int j = 0; j < 2 * kM; ++j) own[j] = acc_[j / 2][accumulator(row / 4 + i, j % 2)];
        use(reinterpret_cast<Element*>(as_global(outs[i])), own);
      }
    }
  }

  const Activation& activation_;
  const EpilogueParams& loaded_;
  const Accumulators& acc_;
  const int lane_ = static_cast<int>(hopper::fresh_thread() % wave::kSize);
  const int column_;  // The lane's first.
  const int rows_;    // None if D lacks the warp's columns. It has all of them or none.
};

}  // namespace tilemoe::gemm
