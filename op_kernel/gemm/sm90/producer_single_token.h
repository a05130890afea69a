// A single token's row of A, which the row producers quantise as they load it. That saves the
// quantising launch before each GEMM, and gives the same bits.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/vectors.h"

namespace tilemoe::gemm {

// kKBlocks k-blocks of the row, in registers. Each is held by kKBlockWords neighbouring threads, a
// word in each.
template <int32_t kKey>
class SingleTokenRow {
 public:
  static constexpr int kKBlocks = kRowProducerThreads / kKBlockWords;

  // This reads only B's scales, so it may come before the PDL wait.
  __device__ SingleTokenRow(const KernelArgs& args, const GemmParams& params, const WorkTile& work)
      : params_(params), row_(args.rows(params.a.values).at(0, work.tile.first)) {
    const Matrix& b = params.desc.b;
    if (b.format.scaled_along_row() && word() < Pipeline<kKey>::kSpans) {
      const int row = scale_row(params, work, word() * Pipeline<kKey>::kSpanRows, kGroupColumns);
      b_scales_ = args.view(b.scales).at<float>(work.tile.expert, row);
    }
    next_b_scale_ = b_scale(thread() / kKBlockWords);
  }

  // Loads and quantises the k-blocks from `first` on, which follow the last ones. A warp
  // collective.
  __device__ void load(int first) {
    const int k_block = first + thread() / kKBlockWords;
    b_scale_ = next_b_scale_;
    next_b_scale_ = b_scale(k_block + kKBlocks);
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

  // The threads that hold this k-block write it to a stage, with its scales.
  __device__ void store(const Pipeline<kKey>& pipeline, int k_block, int stage) const {
    if (k_block % kKBlocks != thread() / kKBlockWords) return;
    reinterpret_cast<Word*>(pipeline.row(stage))[swizzled(0, word())] = word_;
    if (word() == 0) pipeline.scales(stage)[0] = a_scale_;
    if (word() < pipeline.kSpans) pipeline.scales(stage)[pipeline.kRows + word()] = b_scale_;
  }

 private:
  static_assert(kKBlockBytes / sizeof(Float8Fn) == kGroupColumns, "a k-block has one scale");

  __device__ static int thread() { return block::thread() % kRowProducerThreads; }
  __device__ static int word() { return thread() % kKBlockWords; }

  __device__ float b_scale(int k_block) const {
    return b_scales_ != nullptr && k_block < params_.k_blocks ? b_scales_[k_block] : 1;
  }

  const GemmParams& params_;
  const std::byte* const row_;
  const float* b_scales_ = nullptr;
  float next_b_scale_;
  Word word_{};
  float a_scale_ = 0;
  float b_scale_ = 1;
};

}  // namespace tilemoe::gemm
