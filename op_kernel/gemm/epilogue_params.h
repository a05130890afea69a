// What an item's epilogue needs of each row and channel, noted in shared memory while its operands
// are on their way.
#pragma once

#include "op_kernel/gemm/scheduler.h"

namespace tilemoe::experts {

class EpilogueParams {
 public:
  // A kernel that works ahead keeps two sets.
  __device__ EpilogueParams(const KernelArgs& args, const GemmParams& params,
                            const SharedLayout& layout, const Shape& shape, int set = 0)
      : layout_(layout), rows_(shape.rows), channels_(shape.b_rows), set_(set) {
    const GemmDesc& desc = params.desc;
    affine_ = (!desc.block_scales && args.view(desc.scales)) || args.view(desc.bias);
    smoothed_ = static_cast<bool>(args.view(desc.smooth));
  }

  // Of the calls of take() that an item needs.
  __device__ int count() const { return affine_ || smoothed_ ? channels_ : rows_; }

  // Notes row i and channel i, if the tile has them.
  __device__ void take(const KernelArgs& args, const GemmParams& params, const WorkTile& work,
                       int i) const {
    const GemmDesc& desc = params.desc;
    if (i < rows_) {
      RowEntry entry{};
      if (i < work.tile.rows) {
        const Route route = args.route(work.tile, i);
        entry.out = args.rows(params.out.values).at(route.token, route.choice) +
                    int64_t{work.slice} * desc.columns * sizeof(float);
        if (const View scales = args.rows(params.out.scales))
          entry.out_scales = scales.at<float>(route.token, route.choice);
        if (desc.weighted) entry.weight = args.route_weight(route.index).weight;
      }
      row(i) = entry;
    }
    if (i < channels_ && (affine_ || smoothed_)) {
      const int expert = work.tile.expert;
      const int row = weight_row(params, work, i);
      const int column = least(work.column + i, desc.columns - 1);
      factors()[i] = desc.block_scales ? 1 : args.view(desc.scales).value(expert, row, 1);
      biases()[i] = args.view(desc.bias).value(expert, row, 0);
      smooth()[i] = args.view(desc.smooth).value(expert, column, 1);
    }
  }

  __device__ RowEntry& row(int i) const { return block::shared(layout_.rows)[set_ * rows_ + i]; }

  // By channel.
  __device__ bool affine() const { return affine_; }
  __device__ float* factors() const { return block::shared(layout_.factors) + set_ * channels_; }
  __device__ float* biases() const { return block::shared(layout_.biases) + set_ * channels_; }

  // By column.
  __device__ bool smoothed() const { return smoothed_; }
  __device__ float* smooth() const { return block::shared(layout_.smooth) + set_ * channels_; }

 private:
  const SharedLayout& layout_;
  const int rows_;
  const int channels_;
  const int set_;
  bool affine_;
  bool smoothed_;
};

}  // namespace tilemoe::experts
