#include "op_host/api/named_call.h"

#include "op_host/api/guard.h"

namespace tilemoe {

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

}  // namespace tilemoe
