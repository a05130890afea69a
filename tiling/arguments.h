// What a kernel receives. Every kernel is `void(Tensors, Tiling, Context)`: the op's generated
// pointer struct, its tiling struct, and the Context below.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "tiling/exchange/trace.h"

namespace tilemoe {

// A tensor that its definition lets have strides. They count elements.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  // The same tensor, once its element type is known.
  template <class U>
  constexpr auto as() const {
    using Element = std::conditional_t<std::is_const_v<T>, const U, U>;
    return Strided<Element>{static_cast<Element*>(data), row_stride, column_stride};
  }

  constexpr T* row(int64_t i) const { return data + i * row_stride; }
  constexpr auto& operator()(int64_t i, int64_t j) const { return row(i)[j * column_stride]; }
};

// Expert ids, int32 or int64.
struct Ids {
  Strided<const void> tensor;
  bool wide;

  constexpr int64_t operator()(int64_t token, int64_t k) const {
    return wide ? tensor.as<int64_t>()(token, k) : tensor.as<int32_t>()(token, k);
  }
};

struct GroupStatus;

struct Context {
  std::byte* workspace;

  // Set for ops that have a group.
  std::byte* window;
  GroupStatus* status;
  uint64_t timeout_ns;
  TraceRing trace;

  int32_t part;   // The launch's.
  int32_t round;  // From 0, of the plan's rounds.
  bool captured;  // Whether the launch goes into a graph. Set only for a group that spans nodes.
};

}  // namespace tilemoe
