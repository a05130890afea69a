// The row of a lone route, which the gatherers quantise as they take it. That saves a launch before
// each product. It has the bits that the launch would give it.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/vectors.h"

namespace tilemoe::experts {

// Some steps of the row. Each lies with kStepWords neighbouring gatherers, a word in each.
template <int32_t kKey>
class SingleTokenRow {
 public:
  static constexpr int kKBlocks = kRowProducerThreads / kKBlockWords;

  // This reads only the weights' scales, so it need not wait for the row.
  __device__ SingleTokenRow(const KernelArgs& args, const GemmParams& params, const WorkTile& work)
      : params_(params), row_(args.rows(params.in.values).at(0, work.tile.first)) {
    const GemmDesc& desc = params.desc;
    if (desc.block_scales && word() < Pipeline<kKey>::kSpans) {
      const int row = weight_row(params, work, word() * Pipeline<kKey>::kScaleSpan);
      block_scales_ = args.view(desc.scales).at<float>(work.tile.expert, row / kGroupColumns);
    }
    next_block_scale_ = block_scale(thread() / kKBlockWords);
  }

  // Takes the steps from `first` on, which follow the last ones. A wave collective.
  __device__ void take(int first) {
    const int k_block = first + thread() / kKBlockWords;
    block_scale_ = next_block_scale_;
    next_block_scale_ = block_scale(k_block + kKBlocks);
    with_float_type(params_.in.values.dtype, [&](auto type) {
      using Pair = VectorPair<decltype(type)>;
      const Pair pair = Pair::load_anywhere(row_, k_block * kKBlockBytes + word() * Pair::kColumns,
                                            params_.desc.k);
      scale_ = scale_for<Float8Fn>(pair.group_peak());
      word_ = pair.template quantised<Float8Fn>(scale_);
    });
  }

  __device__ void lay(const Pipeline<kKey>& pipeline, int k_block, int stage) const {
    if (k_block % kKBlocks != thread() / kKBlockWords) return;
    reinterpret_cast<Word*>(pipeline.row(stage))[swizzled(0, word())] = word_;
    if (word() == 0) pipeline.scales(stage)[0] = scale_;
    if (word() < pipeline.kSpans) pipeline.scales(stage)[pipeline.kRows + word()] = block_scale_;
  }

 private:
  __device__ static int thread() { return block::thread() % kRowProducerThreads; }
  __device__ static int word() { return thread() % kKBlockWords; }

  __device__ float block_scale(int k_block) const {
    return block_scales_ != nullptr && k_block < params_.k_blocks ? block_scales_[k_block] : 1;
  }

  const GemmParams& params_;
  const std::byte* const row_;
  const float* block_scales_ = nullptr;
  float next_block_scale_;
  Word word_{};
  float scale_ = 0;
  float block_scale_ = 1;
};

}  // namespace tilemoe::experts
