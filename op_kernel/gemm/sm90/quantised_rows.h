// A few rows of A, which the row producers quantise as they load them. That saves the quantising
// launch before a GEMM, and gives the same bits.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/vectors.h"

namespace tilemoe::gemm {

// Some k-blocks of a tile's rows, in registers. A team of kKBlockWords neighbouring threads holds
// one k-block of one row, a word in each. So the fewer the rows, the more k-blocks are loaded at
// once.
template <int32_t kKey>
class QuantisedRows {
 public:
  // This reads only the schedule and B's scales, so it may come before the PDL wait.
  __device__ QuantisedRows(const KernelArgs& args, const GemmParams& params, const WorkTile& work)
      : params_(params),
        row_bits_(work.tile.rows > 4   ? 3
                  : work.tile.rows > 2 ? 2
                                       : work.tile.rows - 1) {
    const Route route = args.route(work.tile, least(row(), work.tile.rows - 1));
    row_ = args.rows(params.a.values).at(route.token, route.choice);
    const Matrix& b = params.desc.b;
    if (b.format.scaled_along_row() && word() < Pipeline<kKey>::kSpans) {
      const int block = scale_row(params, work, word() * Pipeline<kKey>::kSpanRows, kGroupColumns);
      b_scales_ = args.view(b.scales).at<float>(work.tile.expert, block);
    }
    next_b_scale_ = b_scale(own_k_block());
  }

  // Those that load() takes, a power of two.
  __device__ int k_blocks() const { return kTeams >> row_bits_; }

  // Loads and quantises the k-blocks from `first` on, which follow the last ones. A warp
  // collective.
  __device__ void load(int first) {
    const int k_block = first + own_k_block();
    b_scale_ = next_b_scale_;
    next_b_scale_ = b_scale(k_block + k_blocks());
    with_float_type(params_.a.format.dtype, [&](auto type) {
      using Pair = VectorPair<decltype(type)>;
      const Pair pair = Pair::load_anywhere(row_, k_block * kGroupColumns + word() * Pair::kColumns,
                                            params_.desc.k);
      const float peak = pair.group_peak();
      const auto quantise = [&](auto to) {
        a_scale_ = scale_for<decltype(to)>(peak);
        word_ = pair.template quantised<decltype(to)>(a_scale_);
      };
      params_.desc.a.dtype == DType::kInt8 ? quantise(int8_t{}) : quantise(Float8Fn{});
    });
  }

  // The threads that hold this k-block write it to a stage, with its scales. The consumers make the
  // proxy fence, which here would wait for the next scale's load.
  __device__ void store(const Pipeline<kKey>& pipeline, int k_block, int stage) const {
    if ((k_block & (k_blocks() - 1)) != own_k_block()) return;
    reinterpret_cast<Word*>(pipeline.row(stage))[swizzled(row(), word())] = word_;
    float* scales = pipeline.scales(stage);
    if (word() == 0) scales[row()] = a_scale_;
    if (row() == 0 && word() < pipeline.kSpans) scales[pipeline.kRows + word()] = b_scale_;
  }

 private:
  static constexpr int kTeams = kRowProducerThreads / kKBlockWords;
  static_assert(kTeams == kQuantisedRows);
  static_assert(kKBlockBytes / sizeof(Float8Fn) == kGroupColumns, "a k-block has one scale");

  __device__ static int thread() { return block::thread() % kRowProducerThreads; }
  __device__ static int word() { return thread() % kKBlockWords; }
  __device__ int row() const { return thread() / kKBlockWords & ((1 << row_bits_) - 1); }
  __device__ int own_k_block() const { return thread() / kKBlockWords >> row_bits_; }

  __device__ float b_scale(int k_block) const {
    return b_scales_ != nullptr && k_block < params_.k_blocks ? b_scales_[k_block] : 1;
  }

  const GemmParams& params_;
  const int row_bits_;
  const std::byte* row_;
  const float* b_scales_ = nullptr;
  float next_b_scale_;
  Word word_{};
  float a_scale_ = 0;
  float b_scale_ = 1;
};

}  // namespace tilemoe::gemm
