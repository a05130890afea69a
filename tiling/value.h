// A tensor as tiling sees it: its shape, and where it will lie when the plan is launched.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "tiling/dtype.h"

namespace tilemoe {

struct Value {
  enum class Home : int32_t { kNowhere, kArgument, kWorkspace, kWindow };

  static constexpr int32_t kMaxDims = 6;
  using Sizes = std::array<int64_t, kMaxDims>;

  // Placeholders for the two strides that a `strided` argument brings with it at launch.
  static constexpr int64_t kRowStride = -1;
  static constexpr int64_t kColumnStride = -2;

  Home home = Home::kNowhere;
  int32_t argument = 0;  // For kArgument, the op's generated TensorIndex.
  DType dtype = DType::kFloat32;
  int32_t dims = 0;
  Sizes shape{};
  Sizes strides{};  // In elements.

  // It starts `offset` bytes into its home, and then so many steps of each placeholder.
  int64_t offset = 0;
  std::array<int64_t, 2> steps{};

  static Value dense(Home home, int64_t offset, DType dtype, std::initializer_list<int64_t> shape);

  explicit operator bool() const { return home != Home::kNowhere; }

  // What it takes if it is contiguous.
  int64_t bytes() const;

  // Views, as PyTorch's of these names. A view of an absent value is absent.
  Value narrow(int32_t dim, int64_t first, int64_t count) const;
  Value select(int32_t dim, int64_t index) const;
  Value unsqueeze(int32_t dim) const;
  Value view(std::initializer_list<int64_t> sizes) const;  // Of a contiguous value.

  void make_contiguous();
};

}  // namespace tilemoe
