// A tensor map of rows, from which TMA loads any run of them, with zeros past the run's end.
//
// It has two dimensions of rows with the same stride: a window, in which the run is placed so that
// both end together, and one that slides the window along. That leaves the address a whole window
// too high. The map cannot start lower instead, as a load that fills zeros may fault unless its
// start is mapped. So a further dimension adds the rest of 2^64.
#pragma once

#include "op_kernel/platform/hopper.h"

namespace tilemoe::gemm {

class RaggedRows {
 public:
  static constexpr int64_t kMaxPitch = int64_t{1} << 34;

  // As hopper::write_tensor_map. `rows` has the pitch as its stride.
  __device__ static void write_map(std::byte* to, std::byte* scratch, uint32_t blank,
                                   const std::byte* data, uint32_t row_bytes,
                                   hopper::Dimension rows) {
    hopper::write_tensor_map<hopper::Swizzle::k128, 4>(to, scratch, blank, data,
                                                       {{row_bytes, hopper::kRowBytes},
                                                        {kWindow, rows.box, rows.stride},
                                                        {rows.size + 1, 1, rows.stride},
                                                        {kWindow + 1, 1, kMaxPitch - rows.stride}});
  }

  struct Corner {
    int coordinates[4];
  };

  // Of the box from that byte of row `first` on, in a run that ends before row `end`.
  __device__ static Corner corner(int byte, int first, int end) {
    return {{byte, kWindow - (end - first), end, kWindow}};
  }

 private:
  static constexpr int kWindow = 1 << 30;
  static_assert(kWindow * uint64_t{kMaxPitch} == 0);
};

}  // namespace tilemoe::gemm
