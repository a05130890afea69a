// Where the GEMM, and the kernels around it, find a tensor.
//
// These kernels serve many ops, so they cannot name the members of an op's Tensors. They take that
// struct as plain words, and each op's tiling says which word is which operand.
#pragma once

#include <array>
#include <cstdint>

#include "tiling/arena.h"
#include "tiling/dtype.h"

namespace tilemoe::gemm {

// The start of any op's Tensors: a word for each pointer and for each stride.
struct Arguments {
  int64_t words[32];
};

enum class Space : int32_t { kNowhere, kArguments, kWorkspace };

// Placeholders for the two strides that a Strided tensor brings with it at launch.
inline constexpr int64_t kRowStride = -1;
inline constexpr int64_t kColumnStride = -2;

// In elements. Weights are indexed by (expert, row, column), and what has a row for each route by
// (token, choice, column). A stride of 0 broadcasts: a token's row serves all its choices.
struct Strides {
  int64_t outer;
  int64_t inner;
  int64_t column = 1;
};

inline constexpr Strides kByToken{kRowStride, 0};

struct Operand {
  Space space = Space::kNowhere;
  DType dtype = DType::kFloat32;
  int32_t itemsize = 4;
  int64_t offset = 0;  // In bytes: of its pointer in the arguments, or of itself in the workspace.
  Strides strides{};
  bool sorted = false;  // Whether a route's row lies at its position in the schedule's order.

  constexpr bool present() const { return space != Space::kNowhere; }
};

// One of the op's tensors. If the call lacks it, kernels find a null pointer.
template <class Tensors, class Member>
Operand argument(Member Tensors::* member, DType dtype, Strides strides) {
  static_assert(sizeof(Tensors) <= sizeof(Arguments));
  const Tensors tensors{};
  const int64_t offset =
      reinterpret_cast<const char*>(&(tensors.*member)) - reinterpret_cast<const char*>(&tensors);
  return {Space::kArguments, dtype, itemsize(dtype), offset, strides};
}

// A new tensor in the workspace, whose outermost size is `outers`.
inline Operand scratch(Arena& workspace, DType dtype, int64_t outers, Strides strides) {
  const int64_t offset = workspace.add<std::byte>(outers * strides.outer * itemsize(dtype)).offset;
  return {Space::kWorkspace, dtype, itemsize(dtype), offset, strides};
}

}  // namespace tilemoe::gemm
