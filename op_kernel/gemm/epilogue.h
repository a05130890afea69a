// What becomes of a tile's sums: scales, bias, activation, smoothing, rounding or quantisation.
//
// It works from shared memory, on eight neighbouring columns a thread, in a rolled loop. So its
// many options cost neither registers nor instantiations, and it writes whole words.
#pragma once

#include "op_kernel/gemm/activation.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/epilogue_params.h"

namespace tilemoe::experts {

class Epilogue {
 public:
  __device__ Epilogue(const GemmParams& params, const EpilogueParams& epilogue_params,
                      int first_column)
      : params_(params), epilogue_params_(epilogue_params), first_column_(first_column) {}

  // Writes a vector of a row, from `sums`, which has all its channels. A wave collective: each
  // kGroupLanes neighbours must hold the vectors of one group, if the result has 8 bits.
  __device__ void finish(const float* acc, int row, int vector) const {
    const GemmDesc& desc = params_.desc;
    const RowEntry& entry = epilogue_params_.row(row);
    const int within = vector * kVector;
    const int column = first_column_ + within;

    Float32x8 result = pre_activation(acc, within, entry);
    const Float32x8 up = desc.gate == Gate::kNone
                             ? Float32x8{{1, 1, 1, 1, 1, 1, 1, 1}}
                             : pre_activation(acc, params_.tile_columns + within, entry);
    activate(desc.activation, result.values, up.values);
    if (epilogue_params_.smoothed()) {
      const Float32x8 smooth = read(epilogue_params_.smooth() + within);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i) result.values[i] *= smooth.values[i];
    }

    const Operand& out = params_.out.values;
    if (out.itemsize > 1) {
      if (entry.out != nullptr)
        write_floats(out.dtype, as_global(entry.out), column, desc.columns, result);
      return;
    }
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      if (column + i >= desc.columns) result.values[i] = 0;
    }
    const float peak = team_peak<kGroupLanes>(result.peak());
    if (entry.out != nullptr) {
      write_scaled(out.dtype, as_global(entry.out),
                   as_global(entry.out_scales) + column / kGroupColumns, column, desc.columns,
                   result, peak);
    }
  }

 private:
  __device__ static Float32x8 read(const float* from) {
    return bit_cast<Float32x8>(*reinterpret_cast<const Stored<float>*>(from));
  }

  // What the activation takes.
  __device__ Float32x8 pre_activation(const float* acc, int first, const RowEntry& entry) const {
    Float32x8 vector = read(acc + first);
    if (epilogue_params_.affine()) {
      const Float32x8 factors = read(epilogue_params_.factors() + first);
      const Float32x8 biases = read(epilogue_params_.biases() + first);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i)
        vector.values[i] = fmaf(vector.values[i], factors.values[i], biases.values[i]);
    }
    if (params_.desc.weighted) {
      TILEMOE_UNROLL
      for (float& value : vector.values) value *= entry.weight;
    }
    return vector;
  }

  const GemmParams& params_;
  const EpilogueParams epilogue_params_;
  const int first_column_;
};

}  // namespace tilemoe::experts
