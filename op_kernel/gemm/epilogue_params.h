// What an item's epilogue needs of each row and channel, noted in shared memory while its operands
// are on their way.
#pragma once

#include "op_kernel/gemm/scheduler.h"

namespace tilemoe::experts {

class Notes {
 public:
  // A kernel that works ahead keeps two sets.
  __device__ Notes(const Job& job, const Product& product, const Staging& staging,
                   const Shape& shape, int set = 0)
      : staging_(staging), rows_(shape.rows), channels_(shape.channels), set_(set) {
    const Layer& layer = product.layer;
    affine_ = (!layer.block_scales && job.view(layer.scales)) || job.view(layer.bias);
    smoothed_ = static_cast<bool>(job.view(layer.smooth));
  }

  // Of the calls of take() that an item needs.
  __device__ int count() const { return affine_ || smoothed_ ? channels_ : rows_; }

  // Notes row i and channel i, if the tile has them.
  __device__ void take(const Job& job, const Product& product, const Item& item, int i) const {
    const Layer& layer = product.layer;
    if (i < rows_) {
      RowEntry entry{};
      if (i < item.tile.rows) {
        const Route route = job.route(item.tile, i);
        entry.out = job.rows(product.out.values).at(route.token, route.choice) +
                    int64_t{item.slice} * layer.columns * sizeof(float);
        if (const View scales = job.rows(product.out.scales))
          entry.out_scales = scales.at<float>(route.token, route.choice);
        if (layer.weighted) entry.weight = job.share(route.index).weight;
      }
      row(i) = entry;
    }
    if (i < channels_ && (affine_ || smoothed_)) {
      const int expert = item.tile.expert;
      const int row = weight_row(product, item, i);
      const int column = least(item.column + i, layer.columns - 1);
      factors()[i] = layer.block_scales ? 1 : job.view(layer.scales).value(expert, row, 1);
      biases()[i] = job.view(layer.bias).value(expert, row, 0);
      smooth()[i] = job.view(layer.smooth).value(expert, column, 1);
    }
  }

  __device__ RowEntry& row(int i) const { return block::shared(staging_.rows)[set_ * rows_ + i]; }

  // By channel.
  __device__ bool affine() const { return affine_; }
  __device__ float* factors() const { return block::shared(staging_.factors) + set_ * channels_; }
  __device__ float* biases() const { return block::shared(staging_.biases) + set_ * channels_; }

  // By column.
  __device__ bool smoothed() const { return smoothed_; }
  __device__ float* smooth() const { return block::shared(staging_.smooth) + set_ * channels_; }

 private:
  const Staging& staging_;
  const int rows_;
  const int channels_;
  const int set_;
  bool affine_;
  bool smoothed_;
};

}  // namespace tilemoe::experts
