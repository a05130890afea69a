#include "op_host/definition/definition.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <set>
#include <utility>

#include "op_host/definition/gradient.h"
#include "op_host/definition/yaml_reader.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

constexpr int kMaxVersion = 99;

// "Row[T, min(H, 8)]" as {"Row", "T", "min(H, 8)"}; empty if it is not of that form.
std::vector<std::string> split_type(std::string_view type) {
  const size_t open = type.find('[');
  if (open == std::string_view::npos || !type.ends_with(']')) return {};
  std::vector<std::string> parts{trim(type.substr(0, open))};
  size_t start = open + 1;
  int depth = 0;
  for (size_t i = start; i < type.size(); ++i) {
    depth += static_cast<int>(type[i] == '(') - static_cast<int>(type[i] == ')');
    if ((type[i] == ',' && depth == 0) || i + 1 == type.size()) {
      parts.push_back(trim(type.substr(start, i - start)));
      start = i + 1;
    }
  }
  return parts;
}

// Names that the generated C, C++ and Python would trip over.
bool is_reserved(std::string_view name) {
  static const std::set<std::string_view> kReserved{"auto",
                                                    "case",
                                                    "char",
                                                    "class",
                                                    "const",
                                                    "def",
                                                    "default",
                                                    "double",
                                                    "executor",
                                                    "float",
                                                    "for",
                                                    "from",
                                                    "in",
                                                    "int",
                                                    "is",
                                                    "lambda",
                                                    "long",
                                                    "new",
                                                    "None",
                                                    "out",
                                                    "return",
                                                    "short",
                                                    "static",
                                                    "struct",
                                                    "this",
                                                    "tiling_key",
                                                    "void",
                                                    "while",
                                                    "workspace_bytes"};
  return kReserved.contains(name) || name.starts_with("has_") || name.starts_with('_');
}

class Reader : public YamlReader {
 public:
  Definition read(const std::string& file, std::string_view yaml,
                  const IncludeReader& read_include) {
    const Node root = load(file, yaml);
    fields(root, {"op", "summary", "inputs", "outputs"},
           {"tiling_keys", "doc", "include", "types", "attrs", "let", "require", "gradient"});
    def_.name = text(root["op"]);
    if (def_.name != std::filesystem::path(file).stem() || !is_free_name(def_.name)) {
      reject(root["op"], "op '", def_.name, "' must be an identifier, and the name of its file");
    }
    def_.summary = text(root["summary"]);
    def_.doc = doc(root);

    for (const Node& path : sequence(root["include"])) include(path, read_include);
    parts_.push_back({file, root});

    // Slots are numbered in the order in which their values become known.
    each_shared("types", &Reader::read_type);
    each(root["attrs"], &Reader::read_attr);
    each_shared("let", &Reader::reserve_let);
    each(root["inputs"], &Reader::declare_dims);
    each_shared("let", &Reader::read_let);
    each(root["inputs"], &Reader::read_input);
    def_.input_count = def_.tensors.size();
    each(root["outputs"], &Reader::read_output);
    for_each_part([&](const Node& part) {
      for (const Node& rule : sequence(part["require"])) read_requirement(rule);
    });
    each_shared("tiling_keys", &Reader::read_key);
    if (root["gradient"]) def_.gradient = read_gradient(*this, root["gradient"], def_);

    if (def_.input_count == 0) reject(root["inputs"], "an op needs an input");
    if (def_.keys.empty())
      reject(root["tiling_keys"] ? root["tiling_keys"] : root, "an op needs a tiling key");
    return std::move(def_);
  }

 private:
  // An included file, or the definition's own.
  struct Part {
    std::string file;
    Node root;
  };

  void include(const Node& path, const IncludeReader& read_include) {
    const auto yaml = read_include ? read_include(text(path)) : std::nullopt;
    if (!yaml) reject(path, "the included file '", text(path), "' cannot be read");
    const std::filesystem::path including = file();
    const Node root = load(including.parent_path() / text(path), *yaml);
    fields(root, {}, {"types", "let", "require", "tiling_keys"});
    parts_.push_back({file(), root});
    blame(including);
  }

  // The definition's own part is the last.
  template <class Read>
  void for_each_part(Read read) {
    for (const Part& part : parts_) {
      blame(part.file);
      read(part.root);
    }
  }

  void each_shared(const char* field, void (Reader::*read)(const Node&, const Node&)) {
    for_each_part([&](const Node& part) { each(part[field], read); });
  }

  // Parses a T from `source`, blaming `at` for a fault.
  template <class T>
  T parse(const Node& at, const std::string& source) const {
    try {
      return T(source, def_.scope);
    } catch (const Error& error) {
      reject(at, error.what());
    }
  }

  Expression condition(const Node& node) const {
    auto parsed = parse<Expression>(node, text(node));
    if (parsed.kind() != Kind::kBool && parsed.kind() != Kind::kInt)
      reject(node, "expected a condition");
    return parsed;
  }

  DType dtype(const Node& node) const {
    const auto parsed = parse_dtype(text(node));
    if (!parsed) reject(node, "unknown dtype '", text(node), "'");
    return *parsed;
  }

  void each(const Node& map, void (Reader::*read)(const Node&, const Node&)) {
    for (const auto& entry : mapping(map)) (this->*read)(entry.first, entry.second);
  }

  std::string claim(const Node& at, const std::string& name) {
    if (!is_free_name(name) || is_reserved(name)) reject(at, "'", name, "' cannot be a name");
    if (!names_.insert(name).second) reject(at, "the name '", name, "' is already taken");
    return name;
  }

  int add_symbol(const Node& at, const std::string& name, Kind kind) {
    if (def_.scope.symbols.size() == kMaxSymbols) reject(at, "more than ", kMaxSymbols, " names");
    def_.scope.symbols.push_back({name, kind});
    return static_cast<int>(def_.scope.symbols.size()) - 1;
  }

  int declare(const Node& at, const std::string& name, Kind kind) {
    return add_symbol(at, claim(at, name), kind);
  }

  // Released calls pass arguments by position, so a later one follows those `before` it.
  int since(const Node& body, int before) {
    const int version = body["since"] ? scalar<int>(body["since"], "a version") : 1;
    if (version < before || version > kMaxVersion) {
      reject(body, "its version is ", version, ", but must be ", before, " to ", kMaxVersion,
             ": later arguments come last");
    }
    def_.version = std::max(def_.version, version);
    return version;
  }

  void read_type(const Node& name, const Node& list) {
    TypeVariable type{text(name), declare(name, text(name), Kind::kDType), {}};
    for (const Node& item : sequence(list)) type.allowed.push_back(dtype(item));
    if (type.allowed.empty()) reject(list, "type '", type.name, "' allows no dtype");
    def_.types.push_back(std::move(type));
  }

  void read_attr(const Node& name, const Node& body) {
    if (def_.attrs.size() == kMaxAttrs) reject(name, "more than ", kMaxAttrs, " attributes");
    fields(body, {}, {"type", "choices", "default", "optional", "symbolic", "since", "doc"});
    if (body["type"].IsDefined() == body["choices"].IsDefined())
      reject(body, "give either 'type' or 'choices'");
    AttrDef attr;
    attr.name = claim(name, text(name));
    attr.doc = doc(body);
    attr.type = body["type"] ? attr_type(body["type"]) : AttrType::kChoice;
    attr.slot = static_cast<int>(def_.scope.symbols.size());
    for (const Node& item : sequence(body["choices"])) {
      attr.choices.push_back(text(item));
      if (!is_free_name("_" + text(item)))
        reject(item, "a choice is made of letters, digits and '_'");
      if (!def_.scope.find_choice(text(item))) def_.scope.choices.push_back(text(item));
    }
    if (attr.type == AttrType::kGroup) {
      def_.group_attr = static_cast<int>(def_.attrs.size());
      for (const std::string_view symbol : kGroupSymbols)
        declare(name, std::string(symbol), Kind::kInt);
    } else {
      constexpr std::array kKinds{Kind::kInt, Kind::kFloat, Kind::kBool, Kind::kDType,
                                  Kind::kChoice};
      add_symbol(name, attr.name, kKinds[static_cast<size_t>(attr.type)]);
    }
    if (body["default"]) attr.fallback = fallback(attr, body["default"]);
    attr.symbolic = flag(body["symbolic"]);
    if (attr.symbolic && attr.type != AttrType::kInt) reject(body, "only an int can be symbolic");
    if (flag(body["optional"])) {
      if (attr.type != AttrType::kGroup) reject(body, "only a group is optional; give a default");
      attr.fallback = 0;
    }
    attr.since = since(body, def_.attrs.empty() ? 1 : def_.attrs.back().since);
    if (attr.since > 1 && !attr.fallback) reject(body, "a later attribute needs a default");
    def_.attrs.push_back(std::move(attr));
  }

  AttrType attr_type(const Node& node) const {
    const auto* const found = std::ranges::find(kAttrTypeNames, text(node));
    if (found == kAttrTypeNames.end() || *found == "choice") {
      reject(node, "unknown attribute type '", text(node),
             "'; expected int, float, bool, dtype or group");
    }
    return static_cast<AttrType>(found - kAttrTypeNames.begin());
  }

  int64_t fallback(const AttrDef& attr, const Node& node) const {
    switch (attr.type) {
      case AttrType::kInt:
        return scalar<int64_t>(node, "an integer");
      case AttrType::kFloat:
        return std::bit_cast<int64_t>(scalar<double>(node, "a number"));
      case AttrType::kBool:
        return flag(node) ? 1 : 0;
      case AttrType::kDType:
        return static_cast<int64_t>(dtype(node));
      default:
        if (std::ranges::count(attr.choices, text(node)) == 0) {
          reject(node, "'", text(node), "' cannot be the default of '", attr.name, "'");
        }
        return def_.scope.find_choice(text(node)).value_or(0);
    }
  }

  std::vector<std::string> type_parts(const Node& node) const {
    std::vector<std::string> parts = split_type(text(node));
    if (parts.empty()) reject(node, "'", text(node), "' is not of the form dtype[dim, ...]");
    if (parts.size() > kMaxDims + 1) reject(node, "more than ", kMaxDims, " dimensions");
    return parts;
  }

  // A bare name that nothing else defines takes its value from the input's shape.
  void declare_dims(const Node& name, const Node& body) {
    fields(body, {"type"}, {"optional", "mutable", "strided", "transposable", "since", "doc"});
    if (flag(body["optional"])) add_symbol(name, "has_" + text(name), Kind::kBool);
    const std::vector<std::string> parts = type_parts(body["type"]);
    if (flag(body["transposable"])) {
      if (parts.size() < 3 || body["strided"] || flag(body["mutable"]))
        reject(body,
               "a transposable input has at least 2 dimensions, and is not strided or mutable");
      declare(name, text(name) + "_transposed", Kind::kBool);
    }
    for (size_t i = 1; i < parts.size(); ++i) {
      if (is_free_name(parts[i]) && !def_.scope.find(parts[i]) && !let_names_.contains(parts[i])) {
        dim_slots_.insert(declare(body["type"], parts[i], Kind::kInt));
      }
    }
  }

  void reserve_let(const Node& name, const Node& /*body*/) { let_names_.insert(text(name)); }

  void read_let(const Node& name, const Node& body) {
    auto value = parse<Expression>(body, text(body));
    const int slot = declare(name, text(name), value.kind());
    def_.lets.push_back({text(name), slot, std::move(value)});
  }

  TensorDef& add_tensor(const Node& name, const Node& body) {
    if (def_.tensors.size() == kMaxTensors) reject(name, "more than ", kMaxTensors, " tensors");
    const Node type = body["type"];
    const std::vector<std::string> parts = type_parts(type);
    TensorDef tensor{.name = claim(name, text(name)),
                     .doc = doc(body),
                     .type = text(type),
                     .dtype = parse<Expression>(type, parts[0])};
    if (tensor.dtype.kind() != Kind::kDType) reject(type, "'", parts[0], "' is not a dtype");
    const auto variable = std::ranges::find(def_.types, parts[0], &TypeVariable::name);
    if (variable != def_.types.end())
      tensor.type_variable = static_cast<int>(variable - def_.types.begin());
    for (size_t i = 1; i < parts.size(); ++i) {
      tensor.dims.push_back({parse<Expression>(type, parts[i])});
      if (tensor.dims.back().size.kind() != Kind::kInt)
        reject(type, "'", parts[i], "' is not a size");
    }
    if (const Node strided = body["strided"]) {
      if (text(strided) != "rows" && text(strided) != "any")
        reject(strided, "strided is 'rows' or 'any'");
      tensor.strides = text(strided) == "rows" ? Strides::kRows : Strides::kAny;
      // A kernel is given two strides.
      const size_t most = tensor.strides == Strides::kRows ? 3 : 2;
      if (tensor.dims.size() > most) reject(strided, "this is for at most ", most, " dimensions");
    }
    const bool starts_list = def_.tensors.size() == def_.input_count;
    tensor.since = since(body, starts_list ? 1 : def_.tensors.back().since);
    return def_.tensors.emplace_back(std::move(tensor));
  }

  void read_input(const Node& name, const Node& body) {
    TensorDef& tensor = add_tensor(name, body);
    tensor.written = flag(body["mutable"]);
    tensor.presence = def_.scope.find("has_" + tensor.name).value_or(-1);
    if (flag(body["transposable"]))
      tensor.transposed = def_.scope.find(tensor.name + "_transposed").value_or(-1);
    if (tensor.since > 1 && (tensor.presence < 0 || tensor.written))
      reject(body, "a later input must be optional, and cannot be mutable");
    for (Dim& dim : tensor.dims) {
      const int slot = def_.scope.find(dim.size.text()).value_or(-1);
      if (dim_slots_.contains(slot)) dim.binds = slot;
    }
  }

  void read_output(const Node& name, const Node& body) {
    fields(body, {"type"}, {"when", "strided", "in_place", "since", "doc"});
    TensorDef& tensor = add_tensor(name, body);
    tensor.written = true;
    if (tensor.since == 1) ++def_.returned_count;
    if (body["when"]) tensor.when = condition(body["when"]);
    if (const Node input = body["in_place"]) {
      const auto found = std::ranges::find(def_.tensors, text(input), &TensorDef::name);
      tensor.in_place = static_cast<int>(found - def_.tensors.begin());
      if (std::cmp_greater_equal(tensor.in_place, def_.input_count))
        reject(input, "'", text(input), "' is not an input");
    }
  }

  void read_requirement(const Node& rule) {
    fields(rule, {"that", "else"}, {});
    Expression that = condition(rule["that"]);
    auto message = parse<Message>(rule["else"], text(rule["else"]));
    const int last = std::max(that.last_symbol(), message.last_symbol());
    def_.requirements.push_back({std::move(that), std::move(message), last});
  }

  void read_key(const Node& number, const Node& body) {
    fields(body, {"name"}, {"kernels", "when", "doc"});
    KeyDef key{.key = scalar<int32_t>(number, "an integer key"),
               .name = text(body["name"]),
               .doc = doc(body),
               .kernels = body["kernels"] ? text(body["kernels"]) : def_.name};
    if (key.key < 0) reject(number, "a tiling key cannot be negative");
    const bool repeated = std::ranges::any_of(def_.keys, [&](const KeyDef& other) {
      return other.key == key.key || other.name == key.name;
    });
    if (repeated) reject(number, "tiling key ", key.key, " repeats a number or a name");
    if (!is_free_name("_" + key.name))
      reject(body["name"], "a key's name is made of letters, digits and '_'");
    if (body["when"]) key.when = condition(body["when"]);
    def_.keys.push_back(std::move(key));
  }

  std::vector<Part> parts_;
  Definition def_;
  std::set<std::string> names_;
  std::set<std::string> let_names_;
  std::set<int> dim_slots_;
};

}  // namespace

tilemoeAttr default_of(const AttrDef& attr, const Scope& scope) {
  const int64_t bits = attr.fallback.value_or(0);
  if (attr.type == AttrType::kChoice) return {.s = scope.choices[bits].c_str()};
  return std::bit_cast<tilemoeAttr>(bits);
}

Definition parse_definition(const std::string& file, std::string_view yaml,
                            const IncludeReader& read_include) {
  Reader reader;
  try {
    return reader.read(file, yaml, read_include);
  } catch (const YAML::Exception& error) {
    fail(Status::kInvalidDefinition, reader.file(), ':', std::max(error.mark.line, 0) + 1, ": ",
         error.msg);
  }
}

}  // namespace tilemoe
