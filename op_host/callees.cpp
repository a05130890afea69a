#include "op_host/callees.h"

#include <algorithm>
#include <utility>

#include "op_host/tensor.h"

namespace tilemoe {
namespace {

// A mistake of the tiling function's, and not of its caller's.
template <class... Parts>
[[noreturn]] void reject(const Op& callee, const Parts&... cause) {
  fail(Status::kInvalidDefinition, "tiling calls ", callee.name, ", ", cause...);
}

template <class Def>
size_t index_of(const Op& op, const std::vector<Def>& defs, std::string_view name) {
  const auto found = std::ranges::find(defs, name, &Def::name);
  if (found == defs.end()) reject(op, "which has no ", name);
  return found - defs.begin();
}

Value contiguous(Value::Home home, const tilemoeTensor& tensor) {
  Value value{.home = home, .dtype = static_cast<DType>(tensor.dtype), .dims = tensor.ndim};
  std::ranges::copy(shape_of(tensor), value.shape.begin());
  value.make_contiguous();
  return value;
}

}  // namespace

Value Callees::argument(int32_t tensor) const {
  const std::optional<tilemoeTensor> form = caller_.form(tensor);
  if (!form) return {};
  Value value = contiguous(Value::Home::kArgument, *form);
  value.argument = tensor;
  std::ranges::copy(strides_of(*form), value.strides.begin());
  const Strides kind = caller_.op().tensors[tensor].strides;
  const int32_t strided = kind == Strides::kContiguous ? 0
                          : kind == Strides::kRows     ? value.dims - 1
                                                       : value.dims;
  if (strided > 0) value.strides[0] = Value::kRowStride;
  if (strided > 1) value.strides[1] = Value::kColumnStride;
  return value;
}

Plan::Appended Callees::itself() const {
  Plan::Appended call{.op = caller_.op().name.c_str()};
  for (int32_t i = 0; i < std::ssize(caller_.op().tensors); ++i)
    call.tensors.push_back(argument(i));
  return call;
}

// Strides that are known only at launch get gaps, so that a callee which cannot follow them says
// so.
tilemoeTensor Callees::stand_in(const Value& value) const {
  tilemoeTensor tensor{};
  tensor.device = caller_.device();
  tensor.dtype = static_cast<int32_t>(value.dtype);
  tensor.ndim = value.dims;
  int64_t extent = 1;
  for (int32_t dim = value.dims - 1; dim >= 0; --dim) {
    tensor.shape[dim] = value.shape[dim];
    tensor.strides[dim] = value.strides[dim] < 0 ? extent + 1 : value.strides[dim];
    extent = std::max(extent, tensor.shape[dim] * tensor.strides[dim]);
  }
  return tensor;
}

tilemoeAttr Callees::attribute(const Op& op, const AttrDef& def, const NamedAttrs& given) const {
  if (def.type == AttrType::kGroup) return {};
  const auto found = std::ranges::find(given, def.name, &NamedAttr::name);
  if (found == given.end()) {
    if (!def.fallback) reject(op, "but gives no ", def.name);
    return default_of(def, op.scope);
  }
  const auto& value = found->value;
  if (def.type == AttrType::kChoice) {
    if (const auto* text = std::get_if<const char*>(&value)) return {.s = *text};
    if (const auto* own = std::get_if<NamedAttr::OwnChoice>(&value))
      return {.s = caller_.op().scope.choices.at(own->number).c_str()};
  } else if (def.type == AttrType::kFloat) {
    if (const auto* real = std::get_if<double>(&value)) return {.f = *real};
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    return {.i = *integer};
  }
  reject(op, "whose ", def.name, " must be a ", kAttrTypeNames[static_cast<size_t>(def.type)]);
}

Definitions::Planned Callees::plan(std::string_view name, const NamedValues& tensors,
                                   const NamedAttrs& attrs, int32_t key, const Plan& caller,
                                   Arena& workspace) const {
  const Op& op = find_op(name);
  std::vector<Value> values(op.tensors.size());
  std::array<tilemoeTensor, kMaxTensors> stand_ins;
  std::array<const tilemoeTensor*, kMaxTensors> given{};
  Value unlisted;
  for (const auto& [tensor, value] : tensors) {
    if (tensor == kUnlisted) {
      unlisted = value;
      continue;
    }
    const size_t i = index_of(op, op.tensors, tensor);
    if (!value) continue;
    if (value.home == Value::Home::kArgument && op.tensors[i].written) {
      const TensorDef& from = caller_.op().tensors[value.argument];
      if (!from.written)
        reject(op, "whose ", tensor, " is written, but ", from.name, " is read-only");
    }
    values[i] = value;
    given[i] = &(stand_ins[i] = stand_in(value));
  }
  for (const NamedAttr& attr : attrs) index_of(op, op.attrs, attr.name);
  std::array<tilemoeAttr, kMaxAttrs> chosen{};
  for (size_t i = 0; i < op.attrs.size(); ++i) chosen[i] = attribute(op, op.attrs[i], attrs);

  const Binding binding(op, given.data(), chosen.data(),
                        op.group_attr < 0 ? nullptr : caller.group);
  Outputs outputs;
  for (size_t i = op.input_count; i < op.tensors.size(); ++i) {
    if (given[i] != nullptr) {
      binding.check_output(i, given[i]);
    } else if (const std::optional<tilemoeTensor> output = binding.output(i)) {
      values[i] = contiguous(Value::Home::kWorkspace, *output);
      values[i].offset = workspace.add<std::byte>(values[i].bytes()).offset;
    }
    outputs.values.push_back({op.tensors[i].name, values[i]});
  }
  const auto plan = std::make_shared<Plan>(binding.plan(caller.platform, key, workspace, unlisted));
  plan->group = nullptr;  // The caller may have lent it a shape that lives only for this call.
  return {{.op = op.name.c_str(), .tensors = std::move(values), .plan = plan}, std::move(outputs)};
}

}  // namespace tilemoe
