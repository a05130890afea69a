// A call by name, in the form of any version of its op.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "op_host/registry.h"
#include "tilemoe/core.h"

namespace tilemoe {

// "dispatch" takes the arguments of version 1, and "dispatch.v2" those of version 2.
struct OpVersion {
  const Op& op;
  int version;

  static OpVersion named(std::string_view name);
};

// Spreads the caller's arrays over all of today's arguments. Later ones are absent, or the default.
class NamedCall : public OpVersion {
 public:
  enum class Given { kInputs, kInputsAndOutputs };

  NamedCall(const char* name, const tilemoeTensor* const* tensors, Given given,
            const tilemoeAttr* attrs);

  NamedCall(const char* name, std::span<const tilemoeArgument> arguments);

  const tilemoeTensor* const* tensors() const { return tensors_.data(); }
  const tilemoeAttr* attrs() const { return attrs_.data(); }

 private:
  std::array<const tilemoeTensor*, kMaxTensors> tensors_{};
  std::array<tilemoeAttr, kMaxAttrs> attrs_{};
};

}  // namespace tilemoe
