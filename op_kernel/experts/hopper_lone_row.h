// The row of a lone route, which the gatherers quantise as they take it. That saves a launch before
// each product. It has the bits that the launch would give it.
#pragma once

#include "op_kernel/chunks.h"
#include "op_kernel/experts/hopper_pipe.h"

namespace tilemoe::experts {

// Some steps of the row. Each lies with kStepWords neighbouring gatherers, a word in each.
template <int32_t kKey>
class LoneRow {
 public:
  static constexpr int kSteps = kGatherers / kStepWords;

  // Takes the steps from `first` on. A wave collective.
  __device__ void take(const Job& job, const Product& product, const Item& item, int first) {
    const Layer& layer = product.layer;
    const int step = first + thread() / kStepWords;
    if (layer.block_scales && word() < Pipe<kKey>::kSpans && step < product.steps) {
      const int row = weight_row(product, item, word() * Pipe<kKey>::kScaleSpan);
      block_scale_ = job.view(layer.scales).at<float>(item.tile.expert, row / kGroupColumns)[step];
    }
    const std::byte* row = job.rows(product.in.values).at(0, item.tile.first);
    with_float_type(product.in.values.dtype, [&](auto type) {
      using Pair = ChunkPair<decltype(type)>;
      const Pair pair =
          Pair::load_anywhere(row, step * kStepBytes + word() * Pair::kColumns, layer.depth);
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

  Word word_{};
  float scale_ = 0;
  float block_scale_ = 1;
};

}  // namespace tilemoe::experts
