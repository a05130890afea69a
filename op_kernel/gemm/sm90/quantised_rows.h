// A few rows of A, which a row producer warp quantises as it loads them. That saves the quantising
// launch before a GEMM, and gives the same bits.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/vectors.h"

namespace tilemoe::gemm {

// A team of kKBlockWords neighbouring lanes holds one k-block of one row, a word in each. Teams
// that the rows leave spare hold the warp's next k-blocks. All of it is a warp collective.
class QuantisedRows {
 public:
  // Lane i has the address of row i.
  __device__ QuantisedRows(const GemmParams& params, const std::byte* row, int rows)
      : params_(params), row_(row), rows_(rows), row_bits_(least(rows - 1, 2)) {}

  // Writes a k-block of all rows to a stage, with their scales.
  __device__ void write(int k_block, Word* words, float* scales) {
    const int ahead = k_block / kRowProducerWarps & ((kTeams >> row_bits_) - 1);
    const int first = k_block - ahead * kRowProducerWarps;
    const int own_ahead = team() >> row_bits_;
    for (const int top : Stride<int>{0, rows_, kTeams}) {
      const int row = top + team() - (own_ahead << row_bits_);
      if (held_ != first || rows_ > kTeams) load(row, first + own_ahead * kRowProducerWarps);
      if (own_ahead != ahead) continue;
      words[swizzled(row, word())] = word_;
      if (word() == 0) scales[row] = scale_;
    }
    held_ = first;
  }

 private:
  static constexpr int kTeams = wave::kSize / kKBlockWords;
  static_assert(kTeams == 4, "row_bits_ is at most 2");
  static_assert(kKBlockBytes / sizeof(Float8Fn) == kGroupColumns, "a k-block has one scale");

  __device__ static int team() { return wave::lane() / kKBlockWords; }
  __device__ static int word() { return wave::lane() % kKBlockWords; }

  __device__ void load(int row, int k_block) {
    const std::byte* from = as_global(wave::shuffle(row_, row));
    with_float_type(params_.a.format.dtype, [&](auto type) {
      using Pair = VectorPair<decltype(type)>;
      const Pair pair = Pair::load_anywhere(from, k_block * kGroupColumns + word() * Pair::kColumns,
                                            params_.desc.k);
      const float peak = pair.group_peak();
      const auto quantise = [&](auto to) {
        scale_ = scale_for<decltype(to)>(peak);
        word_ = pair.template quantised<decltype(to)>(scale_);
      };
      params_.desc.a.dtype == DType::kInt8 ? quantise(int8_t{}) : quantise(Float8Fn{});
    });
  }

  const GemmParams& params_;
  const std::byte* const row_;
  const int rows_;
  const int row_bits_;
  int held_ = -1;  // The first team's k-block.
  Word word_{};
  float scale_ = 0;
};

}  // namespace tilemoe::gemm
