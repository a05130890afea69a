#include "op_host/tensor.h"

#include <algorithm>
#include <array>
#include <utility>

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

bool is_transposed(const tilemoeTensor& tensor) {
  const bool sixteen_bits = tensor.dtype == TILEMOE_BFLOAT16 || tensor.dtype == TILEMOE_FLOAT16;
  if (!sixteen_bits || tensor.ndim < 2 || has_strides(tensor, Strides::kContiguous)) return false;
  tilemoeTensor swapped = tensor;
  std::swap(swapped.shape[tensor.ndim - 2], swapped.shape[tensor.ndim - 1]);
  std::swap(swapped.strides[tensor.ndim - 2], swapped.strides[tensor.ndim - 1]);
  return has_strides(swapped, Strides::kContiguous);
}

bool has_strides(const tilemoeTensor& tensor, const TensorDef& def) {
  return has_strides(tensor, def.strides) || (def.transposed >= 0 && is_transposed(tensor));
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
