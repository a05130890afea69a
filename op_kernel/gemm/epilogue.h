// The epilogue: B's scales, bias, activation, smoothing, and rounding or quantisation.
//
// It reads the accumulators from shared memory, eight neighbouring columns a thread, in a rolled
// loop. So its many options cost neither registers nor instantiations, and it writes whole words.
// sm90/epilogue_wide.h has a second epilogue, which stays in registers.
#pragma once

#include "op_kernel/gemm/activation.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/epilogue_params.h"

namespace tilemoe::gemm {

// Where half of a vector lies in a row of floats in shared memory, if that is not swizzled.
struct InOrder {
  constexpr unsigned operator()(int /*row*/, unsigned vector, unsigned half) const {
    return vector * kVector + half * kVector / 2;
  }
};

class Epilogue {
 public:
  __device__ Epilogue(const GemmParams& params, const EpilogueParams& loaded, int first_column)
      : params_(params), loaded_(loaded), first_column_(first_column) {}

  // Writes one vector of a row of D. `acc` has that row's accumulators for all the tile's B rows.
  // A wave collective: if D has scales, each kGroupLanes neighbours must take one group's vectors.
  // `place` orders the columns of `acc`, and as in row 0 those of the B rows' parameters.
  template <class Place = InOrder>
  __device__ void store(const float* acc, int row, int vector, Place place = {}) const {
    const GemmDesc& desc = params_.desc;
    const OutputRow& out = loaded_.row(row);
    const int within = vector * kVector;
    const int column = first_column_ + within;

    Float32x8 result = pre_activation(acc, row, within, place);
    const Float32x8 up = desc.gate == Gate::kNone
                             ? Float32x8{{1, 1, 1, 1, 1, 1, 1, 1}}
                             : pre_activation(acc, row, params_.tile_columns + within, place);
    activate(desc.activation, result.values, up.values);
    if (loaded_.smoothed()) {
      const Float32x8 smooth = read(loaded_.smooth(), 0, within, place);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i) result.values[i] *= smooth.values[i];
    }

    const Format& format = params_.d.format;
    if (!format.scaled()) {
      if (out.values != nullptr)
        write_floats(format.dtype, as_global(out.values), column, desc.n, result);
      return;
    }
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      if (column + i >= desc.n) result.values[i] = 0;
    }
    const float peak = team_peak<kGroupLanes>(result.peak());
    if (out.values != nullptr) {
      write_scaled(format.dtype, as_global(out.values),
                   as_global(out.scales) + column / kGroupColumns, column, desc.n, result, peak);
    }
  }

 private:
  template <class Place>
  __device__ static Float32x8 read(const float* floats, int row, int first, Place place) {
    const auto word = [&](int half) {
      return *reinterpret_cast<const Word*>(
          floats + place(row, static_cast<unsigned>(first) / kVector, half));
    };
    return bit_cast<Float32x8>(Stored<float>{{word(0), word(1)}});
  }

  // The gates or the ups of the eight B rows from `first` on.
  template <class Place>
  __device__ Float32x8 pre_activation(const float* acc, int row, int first, Place place) const {
    Float32x8 vector = read(acc, row, first, place);
    if (loaded_.affine()) {
      const Float32x8 factors = read(loaded_.factors(), 0, first, place);
      const Float32x8 biases = read(loaded_.biases(), 0, first, place);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i)
        vector.values[i] = fmaf(vector.values[i], factors.values[i], biases.values[i]);
    }
    if (params_.desc.weighted) {
      TILEMOE_UNROLL
      for (float& value : vector.values) value *= loaded_.row(row).weight;
    }
    return vector;
  }

  const GemmParams& params_;
  const EpilogueParams loaded_;
  const int first_column_;
};

}  // namespace tilemoe::gemm
