#include "op_host/definition/gradient.h"

#include <algorithm>
#include <span>

namespace tilemoe {
namespace {

using YAML::Node;

TextPairs text_pairs(const YamlReader& yaml, const Node& map) {
  TextPairs pairs;
  for (const auto& entry : yaml.mapping(map))
    pairs.emplace_back(yaml.text(entry.first), yaml.text(entry.second));
  return pairs;
}

std::vector<CallDef> read_calls(const YamlReader& yaml, const Node& list) {
  std::vector<CallDef> calls;
  for (const Node& call : yaml.sequence(list)) {
    yaml.fields(call, {"op"}, {"with", "gives", "when"});
    calls.push_back({yaml.text(call["op"]), text_pairs(yaml, call["with"]),
                     text_pairs(yaml, call["gives"]),
                     call["when"] ? std::optional(yaml.text(call["when"])) : std::nullopt});
  }
  return calls;
}

}  // namespace

GradientDef read_gradient(const YamlReader& yaml, const Node& body, const Definition& def) {
  yaml.fields(body, {}, {"constant", "require", "forward", "backward"});
  GradientDef gradient{.forward = read_calls(yaml, body["forward"]),
                       .backward = read_calls(yaml, body["backward"])};
  if (gradient.forward.empty() && gradient.backward.empty())
    yaml.reject(body, "a gradient needs a call in 'forward' or 'backward'");
  const std::span inputs = std::span(def.tensors).first(def.input_count);
  for (const Node& input : yaml.sequence(body["constant"])) {
    const std::string& name = gradient.constant.emplace_back(yaml.text(input));
    if (std::ranges::count(inputs, name, &TensorDef::name) == 0)
      yaml.reject(input, "'", name, "' is not an input");
  }
  for (const Node& rule : yaml.sequence(body["require"])) {
    yaml.fields(rule, {"that", "else"}, {});
    gradient.requirements.emplace_back(yaml.text(rule["that"]), yaml.text(rule["else"]));
  }
  return gradient;
}

}  // namespace tilemoe
