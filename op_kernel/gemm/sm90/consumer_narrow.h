// Hopper's tile for small batches, where all that matters is to keep the weights streaming. They
// take the instruction's side of 64 rows, and the routes the side that can be short.
#pragma once

#include "op_kernel/gemm/epilogue.h"
#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::experts {

class NarrowTile {
 public:
  using Feed = Pipe<kHopperNarrow>;

  __device__ NarrowTile(const Product& product, const Feed& pipe, int rows)
      : product_(product), pipe_(pipe), rows_(rows) {}

  __device__ void accumulate(Turn& stage) {
    const DType dtype = product_.layer.weights.dtype;
    if (dtype == DType::kBFloat16) {
      multiply<BFloat16>(stage);
    } else if (dtype == DType::kFloat16) {
      multiply<Half>(stage);
    } else {
      multiply<Float8Fn>(stage);
    }
  }

  // The sums are turned around in shared memory. Their set is free: to pass the last item's
  // meeting, every thread had finished the item before that.
  __device__ void write(const Notes& notes, int set) const {
    float* staged = block::shared(pipe_.staging().sums) + set * Feed::kRows * kPitch;
    TILEMOE_UNROLL
    for (int i = 0; i < kSums; ++i)
      staged[matrix::column(i) * kPitch + wave::index() * matrix::kRows + matrix::row(i)] =
          sums_[0][i];
    pipe_.meeting().arrive();
    pipe_.meeting().wait(set);

    const Epilogue epilogue(product_, notes, pipe_.item(set).column);
    const int vector_bits = lowest_bit(static_cast<uint32_t>(product_.tile_columns / kVector));
    const int vectors = round_up(rows_ << vector_bits, wave::kSize);
    for (const int i : Stride<int>{block::thread(), vectors, Feed::kMultipliers}) {
      const int row = i >> vector_bits;
      epilogue.finish(staged + row * kPitch, row, i - (row << vector_bits));
    }
  }

 private:
  static constexpr int kSums = Feed::kRows / 2;
  static constexpr int kPitch = shape_of(kHopperNarrow).sums_pitch();

  template <class T>
  __device__ void multiply(Turn& stage) {
    hopper::Multiplier<T> multiplier;
    float partial[1][kSums] = {};
    float(&target)[1][kSums] = Float8<T> ? partial : sums_;
    for ([[maybe_unused]] const int step : one_by_one(agreed(product_.steps))) {
      pipe_.full(stage.place).wait(stage.parity);
      hopper::fence_products();
      multiplier.start(target, Feed::operand(stage.place, Feed::kRows), Feed::operand(stage.place),
                       !Float8<T>);
      multiplier.template wait<0>(target);
      if constexpr (Float8<T>) {
        const float* scales = pipe_.scales(stage.place);
        const float block_scale = scales[Feed::kRows + wave::index()];
        TILEMOE_UNROLL
        for (int i = 0; i < kSums; ++i)
          sums_[0][i] = fmaf(partial[0][i], scales[matrix::column(i)] * block_scale, sums_[0][i]);
      }
      Feed::leave(pipe_.empty(stage.place));
      stage.advance();
    }
  }

  const Product& product_;
  const Feed& pipe_;
  const int rows_;
  float sums_[1][kSums] = {};
};

}  // namespace tilemoe::experts
