#include "op_host/api/named_call.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "op_host/api/guard.h"
#include "op_host/binding.h"

namespace tilemoe {
namespace {

bool sets_only(const tilemoeArgument& given, bool number, bool choice, bool group) {
  return (number || given.number == 0) && (choice || given.choice == nullptr) &&
         (group || given.group == nullptr);
}

tilemoeAttr attribute_from(const tilemoeArgument& given, const AttrDef& attr) {
  const bool choice = attr.type == AttrType::kChoice;
  const bool group = attr.type == AttrType::kGroup;
  if (given.tensor != nullptr || !sets_only(given, !choice && !group, choice, group))
    refuse(attr.name, " must be given as a ", choice ? "choice" : group ? "group" : "number");
  if (choice) return {.s = given.choice};
  if (group) return {.group = given.group};
  if (attr.type == AttrType::kFloat) return {.f = given.number};
  if (given.number != std::trunc(given.number) || std::abs(given.number) > 0x1p53)
    refuse(attr.name, " is ", given.number, ", which is not an integer");
  return {.i = static_cast<int64_t>(given.number)};
}

}  // namespace

OpVersion OpVersion::named(std::string_view name) {
  const Op& op = find_op(name.substr(0, name.find('.')));
  if (name == op.name) return {op, 1};
  for (int version = 1; version <= op.version; ++version) {
    if (name == concat(op.name, ".v", version)) return {op, version};
  }
  refuse("there is no op '", name, "'; the latest version is ", op.name, ".v", op.version);
}

NamedCall::NamedCall(const char* name, const tilemoeTensor* const* tensors, Given given,
                     const tilemoeAttr* attrs)
    : OpVersion(named(required(name, "op"))) {
  for (size_t i = 0; const AttrDef& attr : op.attrs) {
    attrs_[i] = attr.since <= version ? required(attrs, "attrs")[i] : default_of(attr, op.scope);
    ++i;
  }
  required(tensors, "tensors");
  for (size_t i = 0; i < (given == Given::kInputs ? op.input_count : op.tensors.size()); ++i) {
    if (op.tensors[i].since <= version) tensors_[i] = *tensors++;
  }
}

NamedCall::NamedCall(const char* name, std::span<const tilemoeArgument> arguments)
    : OpVersion(named(required(name, "op"))) {
  in_op(op, [&] {
    std::set<std::string_view> seen;
    for (const tilemoeArgument& given : arguments) {
      const std::string_view key = required(given.name, "an argument's name");
      if (!seen.insert(key).second) refuse(key, " is given twice");
      const auto tensor = std::ranges::find(op.tensors, key, &TensorDef::name);
      const auto attr = std::ranges::find(op.attrs, key, &AttrDef::name);
      if (attr != op.attrs.end()) {
        attrs_[attr - op.attrs.begin()] = attribute_from(given, *attr);
        continue;
      }
      if (tensor == op.tensors.end()) refuse("it has no argument '", key, "'");
      if (!sets_only(given, false, false, false)) refuse(key, " must be given as a tensor");
      tensors_[tensor - op.tensors.begin()] = given.tensor;
    }
    for (size_t i = 0; i < op.attrs.size(); ++i) {
      const AttrDef& attr = op.attrs[i];
      if (seen.contains(attr.name)) continue;
      if (!attr.fallback) refuse(attr.name, " is required");
      attrs_[i] = default_of(attr, op.scope);
    }
  });
}

}  // namespace tilemoe
