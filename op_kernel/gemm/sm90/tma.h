// How a Hopper block describes the weights to its copy engine.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::experts {

// To the copy engine the weights are all experts' rows in one run. Interleaved, they are two runs:
// map 0 has the gates and map 1 the ups.
template <int32_t kKey>
class Maps {
 public:
  static constexpr int kBoxRows = Pipe<kKey>::kChannels / 2;  // Gates, or ups.

  __device__ Maps(const Job& job, const Product& product, const Pipe<kKey>& pipe)
      : job_(job), product_(product), pipe_(pipe) {}

  __device__ int count() const { return product_.layer.gate == Gate::kInterleaved ? 2 : 1; }

  __device__ int rows_per_expert() const {
    return product_.layer.columns * (product_.layer.gate == Gate::kHalves ? 2 : 1);
  }

  __device__ std::byte* operator[](int index) const {
    std::byte* maps = job_.scratch(pipe_.staging().maps);
    const auto slack = -reinterpret_cast<uintptr_t>(maps) % kMapBytes;
    return maps + slack + (4 * block::index() + 2 * job_.part() + index) * kMapBytes;
  }

  // By one wave. They lie in the workspace, which the caller's last launch may still be using.
  __device__ void write() const {
    const View weights = job_.view(product_.layer.weights);
    for (const int index : one_by_one(is_aligned(job_, product_) ? count() : 0)) {
      std::byte* to = (*this)[index];
      const uint32_t blank = pipe_.staging().blank_map[wave::lane()];
      const hopper::Rows rows{.data = weights.at(0, index),
                              .pitch = static_cast<uint64_t>(weights.strides.inner * count()),
                              .bytes = static_cast<uint32_t>(product_.layer.row_bytes()),
                              .count = static_cast<uint32_t>(job_.experts() * rows_per_expert()),
                              .box_rows = kBoxRows};
      if (product_.lead == Lead::kNothing) grid::await_previous();
      hopper::write_map(to, pipe_.map_scratch(), blank, rows);
    }
    Pipe<kKey>::leave(pipe_.mapped());
  }

 private:
  const Job job_;
  const Product& product_;
  const Pipe<kKey>& pipe_;
};

}  // namespace tilemoe::experts
