#include "tiling/value.h"

#include <algorithm>

namespace tilemoe {

Value Value::dense(Home home, int64_t offset, DType dtype, std::initializer_list<int64_t> shape) {
  return Value{.home = home, .dtype = dtype, .offset = offset}.view(shape);
}

int64_t Value::bytes() const {
  int64_t total = itemsize(dtype);
  for (int32_t dim = 0; dim < dims; ++dim) total *= shape[dim];
  return total;
}

Value Value::narrow(int32_t dim, int64_t first, int64_t count) const {
  Value part = *this;
  part.shape[dim] = count;
  if (count == 0) return part;  // An empty argument may be null, and has no address to step from.
  if (strides[dim] < 0) {
    part.steps[strides[dim] == kRowStride ? 0 : 1] += first;
  } else {
    part.offset += first * strides[dim] * itemsize(dtype);
  }
  return part;
}

Value Value::select(int32_t dim, int64_t index) const {
  Value part = narrow(dim, index, 1);
  for (Sizes* sizes : {&part.shape, &part.strides})
    std::shift_left(sizes->begin() + dim, sizes->end(), 1);
  --part.dims;
  return part;
}

Value Value::unsqueeze(int32_t dim) const {
  Value whole = *this;
  for (Sizes* sizes : {&whole.shape, &whole.strides})
    std::shift_right(sizes->begin() + dim, sizes->end(), 1);
  whole.shape[dim] = whole.strides[dim] = 1;
  ++whole.dims;
  return whole;
}

Value Value::view(std::initializer_list<int64_t> sizes) const {
  Value other = *this;
  other.dims = static_cast<int32_t>(sizes.size());
  std::ranges::copy(sizes, other.shape.begin());
  other.make_contiguous();
  return other;
}

void Value::make_contiguous() {
  int64_t stride = 1;
  for (int32_t dim = dims - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
}

}  // namespace tilemoe
