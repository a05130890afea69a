// Questions about a tilemoeTensor.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "op_host/definition/definition.h"
#include "tilemoe/core.h"

namespace tilemoe {

inline std::span<const int64_t> shape_of(const tilemoeTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

inline std::span<const int64_t> strides_of(const tilemoeTensor& tensor) {
  return {tensor.strides, static_cast<size_t>(tensor.ndim)};
}

inline bool same_device(tilemoeDevice a, tilemoeDevice b) {
  return a.platform == b.platform && a.index == b.index;
}

bool is_empty(const tilemoeTensor& tensor);

// Whether its strides are of the given kind. Those of dims of size 1 never matter.
bool has_strides(const tilemoeTensor& tensor, Strides kind);

// Whether it has 16 bits, and is contiguous only once its last two dims are swapped.
bool is_transposed(const tilemoeTensor& tensor);

// Whether its strides are any that the definition allows.
bool has_strides(const tilemoeTensor& tensor, const TensorDef& def);

void set_contiguous_strides(tilemoeTensor& tensor);

std::string to_string(tilemoeDevice device);         // cuda:0
std::string to_string(const tilemoeTensor& tensor);  // bfloat16[4, 8]

}  // namespace tilemoe
