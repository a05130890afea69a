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

Parameter tensor_parameter(const Definition& def, size_t index, Overload overload) {
  const TensorDef& tensor = def.tensors[index];
  const bool optional = is_optional(def, index, overload);
  const std::string set(index / 26 + 1, static_cast<char>('a' + index % 26));
  const std::string alias = tensor.written ? concat('(', set, "!)") : "";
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
    case AttrType::kGroup:
      return R"("")";
    default:
      return "";  // A schema has no spelling for most dtypes.
  }
}

Parameter attr_parameter(const Definition& def, size_t index) {
  constexpr std::array kTypes{"int", "float", "bool", "ScalarType", "str", "str"};
  const AttrDef& attr = def.attrs[index];
  if (attr.type == AttrType::kDType && attr.since > 1)
    return {"ScalarType? " + attr.name, "None"};  // None stands for the default.
  return {concat(attr.symbolic ? "SymInt" : kTypes[static_cast<size_t>(attr.type)], ' ', attr.name),
          fallback_text(attr, def.scope)};
}

std::string parameters(const Definition& def, Overload overload) {
  std::vector<Parameter> all;
  for (const auto [kind, index] : schema_arguments(def, overload)) {
    if (kind == Argument::kTensor) all.push_back(tensor_parameter(def, index, overload));
    if (kind == Argument::kAttr) all.push_back(attr_parameter(def, index));
    if (kind == Argument::kKey) all.push_back({"int tiling_key", "-1"});
  }

  // Only a trailing run may have defaults.
  for (auto last = all.rbegin(); last != all.rend() && !last->fallback.empty(); ++last)
    last->declaration += '=' + last->fallback;
  return join(all, [](const Parameter& parameter) { return parameter.declaration; });
}

}  // namespace

std::vector<Argument> schema_arguments(const Definition& def, Overload overload) {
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
    if (overload != Overload::kReturning) add_tensors(def.input_count, def.tensors.size());
  }
  return all;
}

bool has_overload(const Definition& def, Overload overload) {
  return overload != Overload::kPartial || def.tensors.back().since > 1;
}

std::string overload_name(const Definition& def, Overload overload) {
  return overload == Overload::kFilling ? def.name + ".out" : def.name;
}

std::string schema(const Definition& def, Overload overload) {
  const size_t count = overload == Overload::kFilling ? 0 : def.returned_count;
  const auto returned = [&](const TensorDef& tensor) {
    return tensor.when || overload == Overload::kPartial ? "Tensor?" : "Tensor";
  };
  return concat(overload_name(def, overload), '(', parameters(def, overload), ") -> (",
                join(std::span(def.tensors).subspan(def.input_count, count), returned), ')');
}

}  // namespace tilemoe
