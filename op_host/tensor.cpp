#include "op_host/tensor.h"

#include <algorithm>
#include <array>

#include "tiling/error.h"

namespace tilemoe {

bool is_empty(const tilemoeTensor& tensor) { return std::ranges::count(shape_of(tensor), 0) > 0; }

bool has_strides(const tilemoeTensor& tensor, Strides kind) {
  if (is_empty(tensor)) return true;
  int64_t dense = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    const bool free = kind == Strides::kAny || (kind == Strides::kRows && dim != tensor.ndim - 1);
    const int64_t stride = tensor.strides[dim];
    if (tensor.shape[dim] > 1 && (free ? stride < 0 : stride != dense)) return false;
    if (__builtin_mul_overflow(dense, tensor.shape[dim], &dense)) return false;
  }
  return true;
}

void set_contiguous_strides(tilemoeTensor& tensor) {
  uint64_t stride = 1;  // Unsigned: a shape too large to exist is refused later.
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.strides[dim] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(tensor.shape[dim], 1);
  }
}

std::string to_string(tilemoeDevice device) {
  constexpr std::array kNames{"cpu", "cuda", "rocm"};
  if (device.platform < 0 || device.platform >= std::ssize(kNames))
    return concat("platform ", device.platform);
  return concat(kNames[device.platform], ':', device.index);
}

std::string to_string(const tilemoeTensor& tensor) {
  return concat(dtype_name(tensor.dtype), '[', join(shape_of(tensor)), ']');
}

}  // namespace tilemoe
