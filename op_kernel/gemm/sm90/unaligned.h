// Operands whose rows are not aligned to words, which neither TMA nor cp.async can load. The row
// producers copy both A and B byte by byte.
#pragma once

#include "op_kernel/gemm/sm90/pair_layout.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::gemm {

// One k-block of a tile, as it lies in a stage.
template <int32_t kKey, bool kTransposed>
class UnalignedKBlock {
 public:
  __device__ UnalignedKBlock(const KernelArgs& args, const GemmParams& params, const WorkTile& work,
                             int k_block)
      : args_(args), params_(params), work_(work), k_block_(k_block) {}

  // A team of `threads`, in which this is number `thread`, copies the rows from `first` on.
  __device__ void copy(Word* to, int first, int thread, int threads) const {
    const int word = thread % kKBlockWords;
    for (const int row : Stride<int>{first + thread / kKBlockWords, Pipeline<kKey>::kKBlockRows,
                                     threads / kKBlockWords}) {
      const bool shuffled = row >= kRows && params_.desc.shuffled;
      to[shuffled ? in_core_matrix(row, word) : swizzled(row, word)] = read(row, word);
    }
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;

  __device__ Word read(int row, int word) const {
    const GemmDesc& desc = params_.desc;
    const View weights = args_.view(desc.b.values);
    const int within = word * static_cast<int>(sizeof(Word));
    int offset = k_block_ * kKBlockBytes + within;
    int left = params_.row_bytes - offset;
    const std::byte* from = nullptr;
    if (row < kRows) {
      if (row >= work_.tile.rows) return {};
      const Route route = route_of_a<kKey>(args_, params_, work_.tile, row);
      from = args_.rows(params_.a.values).at(route.token, route.choice);
    } else if (kTransposed) {
      const int64_t k = k_block_ * hopper::kBoxSide + (row - kRows) % hopper::kBoxSide;
      from = weights.at(work_.tile.expert) + k * weights.strides.column;
      offset = 2 * box_start(params_, work_, (row - kRows) / hopper::kBoxSide) + within;
      left = static_cast<int>(weights.strides.column) - offset;
    } else {
      int b_row = row - kRows;
      if constexpr (config_of(kKey).in_pairs) b_row = PairLayout<kKey>::b_row_at(desc.gate, b_row);
      from = weights_at(weights, desc, work_.tile.expert, weight_row(params_, work_, b_row));
      if (desc.shuffled) offset *= kShuffledRows;
    }
    return read_bytes(from + offset, left);
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const WorkTile& work_;
  const int k_block_;
};

}  // namespace tilemoe::gemm
