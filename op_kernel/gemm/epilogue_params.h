// What a work tile's epilogue needs of each row of D and of each B row: addresses, scales, biases.
// They are loaded into shared memory while the mainloop's first operands are on their way.
#pragma once

#include "op_kernel/gemm/scheduler.h"
#include "tiling/gemm/configs.h"

namespace tilemoe::gemm {

class EpilogueParams {
 public:
  // With `biases_only` there is no room for factors or smoothing.
  __device__ EpilogueParams(const KernelArgs& args, const GemmParams& params,
                            const SharedLayout& layout, TileShape tile, int slot = 0,
                            bool biases_only = false)
      : layout_(layout),
        rows_(tile.rows),
        b_rows_(tile.b_rows),
        slot_(slot),
        biases_only_(biases_only) {
    const GemmDesc& desc = params.desc;
    affine_ = (desc.b.format.scaled() && !desc.b.format.scaled_along_row()) || args.view(desc.bias);
    smoothed_ = static_cast<bool>(args.view(desc.smooth));
  }

  // A work tile needs load() for each i below this.
  __device__ int count() const { return affine_ || smoothed_ ? b_rows_ : rows_; }

  // Loads those of row i and of B row i, if the tile has so many. The B row's go to `place`.
  __device__ void load(const KernelArgs& args, const GemmParams& params, const WorkTile& work,
                       int i, int place) const {
    load<false>(args, params, work, i, place, [&] { return args.route(work.tile, i); });
  }

  // Loads all of them with one wave, whose lookups of the kRows routes are in flight together.
  template <int kRows, class RouteOfRow>
  __device__ void load_as_wave(const KernelArgs& args, const GemmParams& params,
                               const WorkTile& work, RouteOfRow route_of_row) const {
    // A small batch would lose more in the instruction cache than its few lookups take.
    if (kRows > 16 && params.d_in_order) {
      const View d = args.view(params.d.values);
      for (const int i : wave::by_lane(kRows))
        row(i).values = i < work.tile.rows ? d.at(0, work.tile.first + i) : nullptr;
      return;
    }
    load_ahead<ceil_div(kRows, wave::kSize)>(
        wave::by_lane(work.tile.rows), [&](int i) { return route_of_row(i).index; },
        [&](int i, int32_t route) { row(i).route = route; });
    for (const int i : wave::by_lane(count()))
      load<true>(args, params, work, i, i, [&] { return args.route(row(i).route); });
  }

  __device__ OutputRow& row(int i) const { return block::shared(layout_.rows)[slot_ * rows_ + i]; }

  // If affine, an accumulator is multiplied by its B row's factor, and gains that row's bias.
  __device__ bool affine() const { return affine_; }
  __device__ void make_affine() { affine_ = true; }  // For a kernel that has factors of its own.
  __device__ float* factors() const { return block::shared(layout_.factors) + slot_ * b_rows_; }
  __device__ float* biases() const { return block::shared(layout_.biases) + slot_ * b_rows_; }

  // If smoothed, the activation's result is multiplied by its column's factor.
  __device__ bool smoothed() const { return smoothed_; }
  __device__ float* smooth() const { return block::shared(layout_.smooth) + slot_ * b_rows_; }

 private:
  // Only Hopper's kernels are given a D that is sorted.
  template <bool kMayBeSorted, class RouteOfRow>
  __device__ void load(const KernelArgs& args, const GemmParams& params, const WorkTile& work,
                       int i, int place, RouteOfRow route_of_row) const {
    const GemmDesc& desc = params.desc;
    if (i < rows_) {
      OutputRow out{};
      if (i < work.tile.rows) {
        const Route route = route_of_row();
        const auto row_of = [&](const Operand& operand) {
          const Route at = kMayBeSorted && operand.sorted ? args.route(work.tile.first + i) : route;
          return args.rows(operand).at(at.token, at.choice);
        };
        out.values = row_of(params.d.values) + int64_t{work.split} * desc.n * sizeof(float);
        if (desc.scatters) out.values = args.scratch(desc.addresses)[route.index];
        if (args.view(params.d.scales))
          out.scales = reinterpret_cast<float*>(row_of(params.d.scales));
        if (desc.weighted) out.weight = args.route_weight(route.index).weight;
      }
      row(i) = out;
    }
    if (i < b_rows_ && (affine_ || smoothed_)) {
      const int expert = work.tile.expert;
      const int row = weight_row(params, work, i);
      const int column = least(work.column + i, desc.n - 1);
      if (!biases_only_) {
        factors()[place] =
            desc.b.format.scaled_along_row() ? 1 : args.view(desc.b.scales).value(expert, row, 1);
      }
      biases()[place] = args.view(desc.bias).value(expert, row, 0);
      if (!biases_only_) smooth()[place] = args.view(desc.smooth).value(expert, column, 1);
    }
  }

  const SharedLayout& layout_;
  const int rows_;
  const int b_rows_;
  const int slot_;
  const bool biases_only_;
  bool affine_;
  bool smoothed_;
};

}  // namespace tilemoe::gemm
