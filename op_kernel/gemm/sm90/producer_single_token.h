// The row of a lone route, which the gatherers quantise as they take it. That saves a launch before
// each product. It has the bits that the launch would give it.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/vectors.h"

namespace tilemoe::experts {

// Some steps of the row. Each lies with kStepWords neighbouring gatherers, a word in each.
template <int32_t kKey>
class LoneRow {
 public:
  static constexpr int kSteps = kGatherers / kStepWords;

  // This reads only the weights' scales, so it need not wait for the row.
  __device__ LoneRow(const Job& job, const Product& product, const Item& item)
      : product_(product), row_(job.rows(product.in.values).at(0, item.tile.first)) {
    const Layer& layer = product.layer;
    if (layer.block_scales && word() < Pipe<kKey>::kSpans) {
      const int row = weight_row(product, item, word() * Pipe<kKey>::kScaleSpan);
      block_scales_ = job.view(layer.scales).at<float>(item.tile.expert, row / kGroupColumns);
    }
    next_block_scale_ = block_scale(thread() / kStepWords);
  }

  // Takes the steps from `first` on, which follow the last ones. A wave collective.
  __device__ void take(int first) {
    const int step = first + thread() / kStepWords;
    block_scale_ = next_block_scale_;
    next_block_scale_ = block_scale(step + kSteps);
    with_float_type(product_.in.values.dtype, [&](auto type) {
      using Pair = VectorPair<decltype(type)>;
      const Pair pair = Pair::load_anywhere(row_, step * kStepBytes + word() * Pair::kColumns,
                                            product_.layer.depth);
      scale_ = scale_for<Float8Fn>(pair.group_peak());
      word_ = pair.template quantised<Float8Fn>(scale_);
    });
  }

  __device__ void lay(const Pipe<kKey>& pipe, int step, int stage) const {
    if (step % kSteps != thread() / kStepWords) return;
    reinterpret_cast<Word*>(pipe.row(stage))[swizzled(0, word())] = word_;
    if (word() == 0) pipe.scales(stage)[0] = scale_;
    if (word() < pipe.kSpans) pipe.scales(stage)[pipe.kRows + word()] = block_scale_;
  }

 private:
  __device__ static int thread() { return block::thread() % kGatherers; }
  __device__ static int word() { return thread() % kStepWords; }

  __device__ float block_scale(int step) const {
    return block_scales_ != nullptr && step < product_.steps ? block_scales_[step] : 1;
  }

  const Product& product_;
  const std::byte* const row_;
  const float* block_scales_ = nullptr;
  float next_block_scale_;
  Word word_{};
  float scale_ = 0;
  float block_scale_ = 1;
};

}  // namespace tilemoe::experts
