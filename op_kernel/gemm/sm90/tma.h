// The TMA descriptors. Each block writes its own, on the device, so planning needs no address.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

// The element of a transposed B's stored rows at which a box of the work tile's B rows starts.
// Interleaved gates and ups stay so in the stage, and the consumers part their accumulators.
__device__ inline int box_start(const GemmParams& params, const WorkTile& work, int box) {
  const int b_row = box * hopper::kBoxSide;
  if (params.desc.gate == Gate::kInterleaved) return 2 * work.column + b_row;
  const int up = b_row >= params.tile_columns ? 1 : 0;
  return work.column + b_row + up * (params.desc.n - params.tile_columns);
}

// The block's tensor map of that number. The maps lie in the workspace, which the caller's previous
// kernel may still be using, so an op's first launch makes the PDL wait before it writes them.
__device__ inline std::byte* tensor_map(const KernelArgs& args, const TmaParams& tma, int index) {
  std::byte* maps = args.scratch(tma.maps);
  const auto slack = -reinterpret_cast<uintptr_t>(maps) % kTensorMapBytes;
  return maps + slack + (kTensorMapsPerBlock * block::index() + index) * kTensorMapBytes;
}

// To TMA, B is one 2D tensor of all experts' rows. With interleaved gates it is two: map 0 has the
// gates and map 1 the ups. A transposed B is always one, with a row for each expert and k.
//
// A shuffled B already consists of wgmma's core matrices, and TMA only reorders those. Its tensor
// is [group of kShuffledRows, half of the group, word of a row, 128 bytes].
//
// wgmma gives a lane rows g and g + 8 of its warp's 16, where a PairLayout wants neighbours. So
// TMA deals the rows out: the tensor is [warp, row of a quad, quad, bytes], and box m has two rows
// of each quad. Those are rows 2m and 2m + 1 of its four, or its two gates or its two ups.
template <int32_t kKey, bool kTransposed>
class TensorMaps {
 public:
  // Unless transposed, a box is a stage's gates, or its ups.
  static constexpr int kBoxRows = kTransposed ? hopper::kBoxSide : Pipeline<kKey>::kBRows / 2;

  __device__ TensorMaps(const KernelArgs& args, const GemmParams& params, const TmaParams& tma)
      : args_(args), params_(params), tma_(tma) {}

  static constexpr bool kInPairs = config_of(kKey).in_pairs;

  __device__ int count() const {
    return !kTransposed && !kInPairs && params_.desc.gate == Gate::kInterleaved ? 2 : 1;
  }

  // With kInPairs, the neighbouring rows that a quad has.
  __device__ int quad_rows() const { return params_.desc.gate == Gate::kHalves ? 2 : 4; }

  __device__ int rows_per_expert() const {
    if constexpr (kTransposed) return params_.desc.k;
    if constexpr (kInPairs) return params_.desc.b_rows();
    return params_.desc.n * (params_.desc.gate == Gate::kHalves ? 2 : 1);
  }

  __device__ std::byte* operator[](int index) const { return tensor_map(args_, tma_, index); }

  // The setup warp writes them.
  __device__ void write(const Pipeline<kKey>& pipeline) const {
    const View b = args_.view(params_.desc.b.values);
    const auto rows = static_cast<uint32_t>(args_.experts() * rows_per_expert());
    const auto pitch =
        static_cast<uint64_t>(kTransposed ? b.strides.column : b.strides.inner * count());
    const auto bytes = static_cast<uint32_t>(kTransposed ? b.strides.column : params_.row_bytes);
    std::byte* scratch = pipeline.tensor_map_scratch(0);
    for (const int index : one_by_one(is_aligned(args_, params_) ? count() : 0)) {
      const uint32_t blank = tma_.blank[wave::lane()];
      if (params_.prefetch == PdlPrefetch::kNothing) grid::await_previous();
      if constexpr (kInPairs) {
        const uint32_t own = quad_rows();
        hopper::write_tensor_map<hopper::Swizzle::k128, 4>(
            (*this)[index], scratch, blank, b.at(0),
            {{bytes, kKBlockBytes},
             {8, 8, own * pitch},
             {own, 2, pitch},
             {rows / (8 * own), kBoxRows / matrix::kRows, 8 * own * pitch}});
      } else if (!kTransposed && params_.desc.shuffled) {
        hopper::write_tensor_map<hopper::Swizzle::kNone, 4>(
            (*this)[index], scratch, blank, b.at(0),
            {{kKBlockBytes, kKBlockBytes},
             {bytes / uint32_t{sizeof(Word)}, kKBlockWords, kShuffledRows * sizeof(Word)},
             {2, 2, kKBlockBytes},
             {rows / kShuffledRows, kBoxRows / kShuffledRows, kShuffledRows * pitch}});
      } else {
        hopper::write_tensor_map<hopper::Swizzle::k128, 2>(
            (*this)[index], scratch, blank, b.at(0, index),
            {{bytes, kKBlockBytes}, {rows, kBoxRows, pitch}});
      }
    }
    pipeline.arrive_as_warp(pipeline.mapped());
  }

 private:
  const KernelArgs args_;
  const GemmParams& params_;
  const TmaParams& tma_;
};

}  // namespace tilemoe::gemm
