// A product's work, cut into items.
#pragma once

#include "op_kernel/gemm/args.h"

namespace tilemoe::experts {

// Items that are under way together should share their operands in L2. So they go through a band
// of row tiles for each tile of columns in turn.
class Items {
 public:
  __device__ Items(const Job& job, const Product& product)
      : job_(job), product_(product), tiles_(job.tile_count()) {}

  __device__ int count() const { return tiles_ * product_.tile_items; }

  template <class Await = NoWait>
  __device__ Item at(unsigned index, Await await = {}) const {
    constexpr unsigned kBand = 16;
    const unsigned first = index / (kBand * product_.tile_items) * kBand;
    const unsigned height = least(kBand, tiles_ - first);
    const unsigned within = index - first * product_.tile_items;
    const Layer& layer = product_.layer;
    const auto across = static_cast<int32_t>(within / height);
    return {job_.tile(static_cast<int>(first + within % height), await),
            (across >> layer.slice_bits) * product_.tile_columns, across & (layer.slices() - 1)};
  }

 private:
  const Job job_;
  const Product& product_;
  const int tiles_;
};

// The row of the weights that is a channel of an item. The gates of its columns come first, and
// then their ups. Past the last column, that one is repeated.
__device__ inline int weight_row(const Product& product, const Item& item, int channel) {
  const Layer& layer = product.layer;
  const int up = channel >= product.tile_columns ? 1 : 0;
  const int column = least(item.column + channel - up * product.tile_columns, layer.columns - 1);
  return layer.gate == Gate::kInterleaved ? 2 * column + up : column + up * layer.columns;
}

}  // namespace tilemoe::experts
