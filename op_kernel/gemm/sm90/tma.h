// How a Hopper block describes the weights to its copy engine.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::experts {

// To the copy engine the weights are all experts' rows in one run. Interleaved, they are two runs:
// map 0 has the gates and map 1 the ups.
template <int32_t kKey>
class TensorMaps {
 public:
  static constexpr int kBoxRows = Pipeline<kKey>::kBRows / 2;  // Gates, or ups.

  __device__ TensorMaps(const KernelArgs& args, const GemmParams& params,
                        const Pipeline<kKey>& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  __device__ int count() const { return params_.desc.gate == Gate::kInterleaved ? 2 : 1; }

  __device__ int rows_per_expert() const {
    return params_.desc.columns * (params_.desc.gate == Gate::kHalves ? 2 : 1);
  }

  __device__ std::byte* operator[](int index) const {
    std::byte* maps = args_.scratch(pipeline_.layout().maps);
    const auto slack = -reinterpret_cast<uintptr_t>(maps) % kMapBytes;
    return maps + slack + (4 * block::index() + 2 * args_.part() + index) * kMapBytes;
  }

  // By one wave. They lie in the workspace, which the caller's last launch may still be using.
  __device__ void write() const {
    const View weights = args_.view(params_.desc.weights);
    for (const int index : one_by_one(is_aligned(args_, params_) ? count() : 0)) {
      std::byte* to = (*this)[index];
      const uint32_t blank = pipeline_.layout().blank_map[wave::lane()];
      const hopper::Rows rows{.data = weights.at(0, index),
                              .pitch = static_cast<uint64_t>(weights.strides.inner * count()),
                              .bytes = static_cast<uint32_t>(params_.desc.row_bytes()),
                              .count = static_cast<uint32_t>(args_.experts() * rows_per_expert()),
                              .box_rows = kBoxRows};
      if (params_.prefetch == PdlPrefetch::kNothing) grid::await_previous();
      hopper::write_tensor_map(to, pipeline_.map_scratch(), blank, rows);
    }
    Pipeline<kKey>::leave(pipeline_.mapped());
  }

 private:
  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
};

}  // namespace tilemoe::experts
