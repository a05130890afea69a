#include "framework/torch/schema.h"

#include <array>
#include <bit>
#include <iomanip>
#include <span>
#include <vector>

#include "tiling/error.h"

namespace tilemoe {
namespace {

struct Parameter {
  std::string declaration;
  std::string fallback;  // Empty if it has none.
};

Parameter tensor_parameter(const Definition& def, size_t index) {
  const TensorDef& tensor = def.tensors[index];
  const bool optional = tensor.may_be_absent();
  const std::string alias = tensor.written ? concat('(', static_cast<char>('a' + index), "!)") : "";
  return {concat("Tensor", alias, optional ? "? " : " ", tensor.name), optional ? "None" : ""};
}

std::string fallback_text(const AttrDef& attr, const Scope& scope) {
  if (!attr.fallback) return "";
  switch (attr.type) {
    case AttrType::kInt:
      return concat(*attr.fallback);
    case AttrType::kFloat:
      return concat(std::scientific, std::setprecision(17), std::bit_cast<double>(*attr.fallback));
    case AttrType::kBool:
      return *attr.fallback != 0 ? "True" : "False";
    case AttrType::kChoice:
      return concat('"', scope.choices[*attr.fallback], '"');
    default:
      return "";  // A schema has no spelling for most dtypes.
  }
}

Parameter attr_parameter(const Definition& def, size_t index) {
  constexpr std::array kTypes{"int", "float", "bool", "ScalarType", "str", "str"};
  const AttrDef& attr = def.attrs[index];
  if (attr.type == AttrType::kDType && attr.since > 1)
    return {"ScalarType? " + attr.name, "None"};  // None stands for the default.
  return {concat(kTypes[static_cast<size_t>(attr.type)], ' ', attr.name),
          fallback_text(attr, def.scope)};
}

std::string parameters(const Definition& def, bool with_outputs) {
  std::vector<Parameter> all;
  for (const auto [kind, index] : schema_arguments(def, with_outputs)) {
    if (kind == Argument::kTensor) all.push_back(tensor_parameter(def, index));
    if (kind == Argument::kAttr) all.push_back(attr_parameter(def, index));
    if (kind == Argument::kKey) all.push_back({"int tiling_key", "-1"});
  }

  // Only a trailing run may have defaults.
  for (auto last = all.rbegin(); last != all.rend() && !last->fallback.empty(); ++last)
    last->declaration += '=' + last->fallback;
  return join(all, [](const Parameter& parameter) { return parameter.declaration; });
}

}  // namespace

std::vector<Argument> schema_arguments(const Definition& def, bool with_outputs) {
  std::vector<Argument> all;
  for (int version = 1; version <= def.version; ++version) {
    const auto add_tensors = [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        if (def.tensors[i].since == version) all.push_back({Argument::kTensor, i});
      }
    };
    add_tensors(0, def.input_count);
    for (size_t i = 0; i < def.attrs.size(); ++i) {
      if (def.attrs[i].since == version) all.push_back({Argument::kAttr, i});
    }
    if (version == 1) all.push_back({Argument::kKey});
    if (with_outputs) add_tensors(def.input_count, def.tensors.size());
  }
  return all;
}

std::string returning_schema(const Definition& def) {
  const auto outputs = std::span(def.tensors).subspan(def.input_count, def.returned_count);
  return concat(
      def.name, '(', parameters(def, false), ") -> (",
      join(outputs, [](const TensorDef& tensor) { return tensor.when ? "Tensor?" : "Tensor"; }),
      ')');
}

std::string filling_schema(const Definition& def) {
  return concat(def.name, ".out(", parameters(def, true), ") -> ()");
}

}  // namespace tilemoe
