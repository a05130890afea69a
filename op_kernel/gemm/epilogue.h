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

class Epilogue {
 public:
  __device__ Epilogue(const GemmParams& params, const EpilogueParams& loaded, int first_column)
      : params_(params), loaded_(loaded), first_column_(first_column) {}

  // Writes one vector of a row of D. `acc` has that row's accumulators for all the tile's B rows.
  // A wave collective: if D has scales, each kGroupLanes neighbours must take one group's vectors.
  __device__ void store(const float* acc, int row, int vector) const {
    const GemmDesc& desc = params_.desc;
    const OutputRow& out = loaded_.row(row);
    const int within = vector * kVector;
    const int column = first_column_ + within;

    Float32x8 result = pre_activation(acc, within, out);
    const Float32x8 up = desc.gate == Gate::kNone
                             ? Float32x8{{1, 1, 1, 1, 1, 1, 1, 1}}
                             : pre_activation(acc, params_.tile_columns + within, out);
    activate(desc.activation, result.values, up.values);
    if (loaded_.smoothed()) {
      const Float32x8 smooth = read(loaded_.smooth() + within);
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
  __device__ static Float32x8 read(const float* from) {
    return bit_cast<Float32x8>(*reinterpret_cast<const Stored<float>*>(from));
  }

  // The gates or the ups of the eight B rows from `first` on.
  __device__ Float32x8 pre_activation(const float* acc, int first, const OutputRow& out) const {
    Float32x8 vector = read(acc + first);
    if (loaded_.affine()) {
      const Float32x8 factors = read(loaded_.factors() + first);
      const Float32x8 biases = read(loaded_.biases() + first);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i)
        vector.values[i] = fmaf(vector.values[i], factors.values[i], biases.values[i]);
    }
    if (params_.desc.weighted) {
      TILEMOE_UNROLL
      for (float& value : vector.values) value *= out.weight;
    }
    return vector;
  }

  const GemmParams& params_;
  const EpilogueParams loaded_;
  const int first_column_;
};

}  // namespace tilemoe::gemm
