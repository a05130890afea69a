// A call's inputs and attributes, checked against the op's definition. It touches no device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "op_host/registry.h"
#include "tilemoe/core.h"
#include "tiling/compose.h"
#include "tiling/exchange/window.h"
#include "tiling/plan.h"

namespace tilemoe {

// Runs `work`, and puts the op's name before the message of any error.
template <class Work>
auto in_op(const Definition& def, Work work) {
  return blaming(def.name, work);
}

class Binding {
 public:
  // `group` stands in for the op's group attribute, and must outlive the binding.
  Binding(const Op& op, const tilemoeTensor* const* inputs, const tilemoeAttr* attrs,
          const GroupShape* group);

  const Op& op() const { return *op_; }
  tilemoeDevice device() const { return device_; }

  // The contiguous form of tensor `index`, without data; nothing if the call lacks that output.
  std::optional<tilemoeTensor> output(size_t index) const;

  // The same for an input or an output, but that a transposed input has its strides.
  std::optional<tilemoeTensor> form(size_t index) const;

  // Throws unless the inputs are on the group's device.
  void check_group_device(tilemoeDevice device) const;

  // Throws unless the output is as inferred.
  void check_output(size_t index, const tilemoeTensor* tensor) const;

  // Throws if a tensor that is written shares memory with another, unless the op offers that.
  // `tensors` are the inputs followed by the outputs.
  void check_overlaps(const tilemoeTensor* const* tensors) const;

  // The plan's scratch follows what `workspace` holds.
  Plan plan(const Platform& platform, int32_t key = kAnyKey,
            const Arena& workspace = Arena(Plan::kWorkspaceAlignment),
            const Value& unlisted = {}) const;

 private:
  void bind_attr(const AttrDef& attr, tilemoeAttr value);
  void bind_inputs(const tilemoeTensor* const* inputs);
  void check_requirements();
  void check_input(size_t index, const tilemoeTensor* const* inputs) const;
  void check_layout(const TensorDef& def, const tilemoeTensor& tensor) const;
  void check_overlap(size_t output, const tilemoeTensor& written, size_t other,
                     const tilemoeTensor& tensor) const;
  tilemoeTensor expected(const TensorDef& def) const;
  bool holds(const std::optional<Expression>& condition) const;

  const Op* op_;
  const GroupShape* group_;
  tilemoeDevice device_{};
  std::array<int64_t, kMaxSymbols> slots_{};
};

}  // namespace tilemoe
