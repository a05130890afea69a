// Reads YAML strictly, and blames a fault on its file and line.
#pragma once

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>

#include "tiling/error.h"

namespace tilemoe {

inline std::string trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \n");
  if (first == std::string_view::npos) return "";
  return std::string(text.substr(first, text.find_last_not_of(" \n") - first + 1));
}

class YamlReader {
 public:
  using Node = YAML::Node;

  // The file that is being read, which a fault is blamed on.
  const std::string& file() const { return file_; }
  void blame(const std::string& file) { file_ = file; }

  Node load(const std::string& file, std::string_view yaml) {
    file_ = file;
    return YAML::Load(std::string(yaml));
  }

  template <class... Parts>
  [[noreturn]] void reject(const Node& at, const Parts&... parts) const {
    fail(Status::kInvalidDefinition, file_, ':', std::max(at.Mark().line, 0) + 1, ": ", parts...);
  }

  template <class T>
  T scalar(const Node& node, const char* expected) const {
    T value{};
    if (!node.IsScalar() || !YAML::convert<T>::decode(node, value))
      reject(node, "expected ", expected);
    return value;
  }

  std::string text(const Node& node) const { return trim(scalar<std::string>(node, "text")); }
  std::string doc(const Node& map) const { return map["doc"] ? text(map["doc"]) : ""; }
  bool flag(const Node& node) const { return node && scalar<bool>(node, "true or false"); }

  Node sequence(const Node& node) const {
    if (node && !node.IsSequence()) reject(node, "expected a list");
    return node ? node : Node(YAML::NodeType::Sequence);
  }

  Node mapping(const Node& node) const {
    if (!node) return Node(YAML::NodeType::Map);
    if (!node.IsMap()) reject(node, "expected a mapping");
    std::set<std::string> seen;
    for (const auto& entry : node) {
      if (!seen.insert(text(entry.first)).second)
        reject(entry.first, "'", text(entry.first), "' appears twice");
    }
    return node;
  }

  void fields(const Node& map, std::initializer_list<const char*> required,
              std::initializer_list<const char*> optional) const {
    for (const auto& entry : mapping(map)) {
      const std::string field = text(entry.first);
      if (std::ranges::count(required, field) + std::ranges::count(optional, field) == 0) {
        reject(entry.first, "unknown field '", field, "'; expected ", join(required),
               required.size() * optional.size() > 0 ? ", " : "", join(optional));
      }
    }
    for (const char* field : required) {
      if (!map[field]) reject(map, "field '", field, "' is missing");
    }
  }

 private:
  std::string file_;
};

}  // namespace tilemoe
