#include "op_host/definition/describe.h"

#include <bit>
#include <nlohmann/json.hpp>

namespace tilemoe {
namespace {

using Json = nlohmann::ordered_json;

Json text_or_null(const std::optional<Expression>& expression) {
  return expression ? Json(expression->text()) : Json();
}

Json tensor_json(const TensorDef& tensor, const Definition& def) {
  constexpr std::array kStrides{"contiguous", "rows", "any"};
  Json dims = Json::array();
  for (const Dim& dim : tensor.dims)
    dims.push_back({{"size", dim.size.text()}, {"binds", dim.binds >= 0}});
  return {
      {"name", tensor.name},
      {"doc", tensor.doc},
      {"type", tensor.type},
      {"dtype", tensor.dtype.text()},
      {"dims", dims},
      {"strides", kStrides[static_cast<size_t>(tensor.strides)]},
      {"transposable", tensor.transposed >= 0},
      {"written", tensor.written},
      {"optional", tensor.presence >= 0},
      {"when", text_or_null(tensor.when)},
      {"in_place", tensor.in_place < 0 ? Json() : Json(def.tensors[tensor.in_place].name)},
      {"since", tensor.since},
  };
}

Json default_json(const AttrDef& attr, const Scope& scope) {
  if (!attr.fallback) return {};
  switch (attr.type) {
    case AttrType::kFloat:
      return std::bit_cast<double>(*attr.fallback);
    case AttrType::kBool:
      return *attr.fallback != 0;
    case AttrType::kDType:
      return dtype_name(*attr.fallback);
    case AttrType::kChoice:
      return scope.choices[*attr.fallback];
    case AttrType::kGroup:
      return "";
    default:
      return *attr.fallback;
  }
}

Json calls_json(const std::vector<CallDef>& calls) {
  Json list = Json::array();
  for (const CallDef& call : calls) {
    Json& item = list.emplace_back(Json{{"op", call.op},
                                        {"with", Json::object()},
                                        {"gives", Json::object()},
                                        {"when", call.when ? Json(*call.when) : Json()}});
    for (const auto& [argument, source] : call.with) item["with"][argument] = source;
    for (const auto& [output, name] : call.gives) item["gives"][output] = name;
  }
  return list;
}

Json gradient_json(const GradientDef& gradient) {
  Json rules = Json::array();
  for (const auto& [that, message] : gradient.requirements)
    rules.push_back({{"that", that}, {"else", message}});
  return {{"constant", gradient.constant},
          {"require", rules},
          {"forward", calls_json(gradient.forward)},
          {"backward", calls_json(gradient.backward)}};
}

}  // namespace

std::string describe(const Definition& def) {
  Json op{{"name", def.name}, {"summary", def.summary}, {"doc", def.doc}, {"version", def.version}};
  for (const char* map : {"types", "let"}) op[map] = Json::object();
  for (const char* list : {"inputs", "attrs", "outputs", "require", "keys"})
    op[list] = Json::array();

  // Callers size their arrays by the three lists, so those stay as version 1 had them.
  for (const char* list : {"inputs", "attrs", "outputs"}) op["later"][list] = Json::array();
  const auto add = [&](const char* list, const Json& argument) {
    (argument["since"] == 1 ? op : op["later"])[list].push_back(argument);
  };

  for (const TypeVariable& type : def.types) {
    for (const DType dtype : type.allowed) op["types"][type.name].push_back(name(dtype));
  }
  for (size_t i = 0; i < def.tensors.size(); ++i) {
    add(i < def.input_count ? "inputs" : "outputs", tensor_json(def.tensors[i], def));
  }
  for (const AttrDef& attr : def.attrs) {
    add("attrs", {{"name", attr.name},
                  {"doc", attr.doc},
                  {"type", kAttrTypeNames[static_cast<size_t>(attr.type)]},
                  {"choices", attr.choices},
                  {"default", default_json(attr, def.scope)},
                  {"since", attr.since}});
  }
  for (const Let& let : def.lets) op["let"][let.name] = let.value.text();
  for (const Requirement& rule : def.requirements) {
    op["require"].push_back({{"that", rule.condition.text()}, {"else", rule.message.text()}});
  }
  for (const KeyDef& key : def.keys) {
    op["keys"].push_back(
        {{"key", key.key}, {"name", key.name}, {"doc", key.doc}, {"when", text_or_null(key.when)}});
  }
  op["gradient"] = def.gradient ? gradient_json(*def.gradient) : Json();
  return op.dump();
}

}  // namespace tilemoe
