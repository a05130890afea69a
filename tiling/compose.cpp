#include "tiling/compose.h"

#include <algorithm>
#include <utility>

namespace tilemoe {

const Value& Outputs::operator[](std::string_view name) const {
  const auto found = std::ranges::find(values, name, &NamedValue::name);
  if (found == values.end()) fail(Status::kInvalidDefinition, "a callee has no output ", name);
  return found->value;
}

Value Composer::scratch(DType dtype, std::initializer_list<int64_t> shape) {
  Value value = Value::dense(Value::Home::kWorkspace, 0, dtype, shape);
  value.offset = live_.add<std::byte>(value.bytes()).offset;
  if (live_.size() > plan_.workspace.size()) plan_.workspace = live_;
  return value;
}

Outputs Composer::call(std::string_view op, const NamedValues& tensors, const NamedAttrs& attrs,
                       int32_t key) {
  auto [call, outputs] = plan_.definitions->plan(op, tensors, attrs, key, plan_, live_);
  plan_.append(std::move(call));
  return outputs;
}

}  // namespace tilemoe
