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
  __device__ Epilogue(const Product& product, const Notes& notes, int first_column)
      : product_(product), notes_(notes), first_column_(first_column) {}

  // Writes a vector of a row, from `sums`, which has all its channels. A wave collective: each
  // kGroupLanes neighbours must hold the vectors of one group, if the result has 8 bits.
  __device__ void finish(const float* sums, int row, int vector) const {
    const Layer& layer = product_.layer;
    const RowEntry& entry = notes_.row(row);
    const int within = vector * kVector;
    const int column = first_column_ + within;

    Float32x8 result = channels(sums, within, entry);
    const Float32x8 up = layer.gate == Gate::kNone
                             ? Float32x8{{1, 1, 1, 1, 1, 1, 1, 1}}
                             : channels(sums, product_.tile_columns + within, entry);
    activate(layer.activation, result.values, up.values);
    if (notes_.smoothed()) {
      const Float32x8 smooth = read(notes_.smooth() + within);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i) result.values[i] *= smooth.values[i];
    }

    const Operand& out = product_.out.values;
    if (out.itemsize > 1) {
      if (entry.out != nullptr)
        write_floats(out.dtype, as_global(entry.out), column, layer.columns, result);
      return;
    }
    TILEMOE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      if (column + i >= layer.columns) result.values[i] = 0;
    }
    const float peak = team_peak<kGroupLanes>(result.peak());
    if (entry.out != nullptr) {
      write_scaled(out.dtype, as_global(entry.out),
                   as_global(entry.out_scales) + column / kGroupColumns, column, layer.columns,
                   result, peak);
    }
  }

 private:
  __device__ static Float32x8 read(const float* from) {
    return bit_cast<Float32x8>(*reinterpret_cast<const Stored<float>*>(from));
  }

  // What the activation takes.
  __device__ Float32x8 channels(const float* sums, int first, const RowEntry& entry) const {
    Float32x8 vector = read(sums + first);
    if (notes_.affine()) {
      const Float32x8 factors = read(notes_.factors() + first);
      const Float32x8 biases = read(notes_.biases() + first);
      TILEMOE_UNROLL
      for (int i = 0; i < kVector; ++i)
        vector.values[i] = fmaf(vector.values[i], factors.values[i], biases.values[i]);
    }
    if (product_.layer.weighted) {
      TILEMOE_UNROLL
      for (float& value : vector.values) value *= entry.weight;
    }
    return vector;
  }

  const Product& product_;
  const Notes notes_;
  const int first_column_;
};

}  // namespace tilemoe::experts
