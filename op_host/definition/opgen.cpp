// tilemoe_opgen OUT_DIR DEFINITION...
//
// Checks the definitions and writes all the code that derives from them:
//   generated/<op>.h  the structs that the op's tiling and kernels receive
//   collectives.h     a number for each op that has a group, by which ranks compare their calls
//   tilemoe/ops.h     the typed C entry points
//   ops.cpp           their bodies, and the table of ops with each definition's text
#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "op_host/definition/definition.h"
#include "tiling/error.h"

namespace tilemoe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBanner = "/* Generated from the op definitions. Edit those, not this. */\n";

struct Source {
  Definition def;
  std::string yaml;
  std::map<std::string, std::string> included;  // Each file's text, by its path as written.
};

std::string camel(std::string_view snake) {
  std::string out;
  bool upper = true;
  for (const char c : snake) {
    if (c != '_') out += upper ? static_cast<char>(std::toupper(c)) : c;
    upper = c == '_';
  }
  // As DType spells it.
  if (const size_t at = out.find("Bfloat"); at != std::string::npos) out[at + 1] = 'F';
  return out;
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path);
  if (!file) fail(Status::kInvalidDefinition, path.string(), ": cannot be read");
  return concat(file.rdbuf());
}

// Leaves an unchanged file alone, so that editing one op rebuilds one op.
void write_file(const fs::path& path, const std::string& text) {
  if (fs::exists(path) && read_file(path) == text) return;
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path) << text << std::flush))
    fail(Status::kRuntime, path.string(), ": cannot be written");
}

std::string kernel_type(const TensorDef& tensor) {
  const auto dtype = parse_dtype(tensor.dtype.text());
  const std::string element =
      concat(tensor.written ? "" : "const ", dtype ? info(*dtype).c_type : "void");
  return tensor.strides == Strides::kContiguous ? element + '*' : "Strided<" + element + '>';
}

std::string host_type(const Symbol& symbol, const Definition& def) {
  switch (symbol.kind) {
    case Kind::kBool:
      return "bool";
    case Kind::kFloat:
      return "double";
    case Kind::kDType:
      return "DType";
    case Kind::kChoice:
      return std::ranges::count(def.attrs, symbol.name, &AttrDef::name) > 0 ? camel(symbol.name)
                                                                            : "int64_t";
    default:
      return "int64_t";
  }
}

std::string op_header(const Definition& def) {
  std::ostringstream out;
  out << kBanner << "#pragma once\n\n#include <cstdint>\n\n"
      << "#include \"tiling/arguments.h\"\n#include \"tiling/dtype.h\"\n#include "
         "\"tiling/plan.h\"\n\n"
      << "namespace tilemoe::ops::" << def.name << " {\n\n"
      << "inline constexpr const char* kOp = \"" << def.name << "\";\n\nenum Key : int32_t {\n";
  for (const KeyDef& key : def.keys) out << "  k" << camel(key.name) << " = " << key.key << ",\n";
  out << "};\n\n";
  for (const AttrDef& attr : def.attrs) {
    if (attr.type != AttrType::kChoice) continue;
    out << "enum class " << camel(attr.name) << " : int32_t {\n";
    for (const std::string& choice : attr.choices) {
      out << "  k" << camel(choice) << " = " << def.scope.find_choice(choice).value_or(0) << ",\n";
    }
    out << "};\n\n";
  }
  out << "enum TensorIndex : int32_t {\n";
  for (const TensorDef& tensor : def.tensors) out << "  k" << camel(tensor.name) << ",\n";
  out << "};\n\n// What kernels receive. Absent tensors are null; empty ones may be.\nstruct "
         "Tensors {\n";
  for (const TensorDef& tensor : def.tensors) {
    out << "  " << kernel_type(tensor) << ' ' << tensor.name << ";  // " << tensor.type << '\n';
  }
  out << "};\n\n// What tiling receives. Sizes that only absent inputs have are 0.\nstruct Call "
         "{\n";
  for (const Symbol& symbol : def.scope.symbols)
    out << "  " << host_type(symbol, def) << ' ' << symbol.name << ";\n";
  out << "};\n\nvoid tile(const Call& call, Plan& plan);\n\n}  // namespace tilemoe::ops::"
      << def.name << '\n';
  return out.str();
}

struct CAttr {
  const char* type;
  const char* member;  // Of tilemoeAttr.
};

CAttr c_attr(const AttrDef& attr) {
  switch (attr.type) {
    case AttrType::kFloat:
      return {"double", "f"};
    case AttrType::kBool:
      return {"bool", "i"};
    case AttrType::kDType:
      return {"int32_t", "i"};
    case AttrType::kChoice:
      return {"const char*", "s"};
    case AttrType::kGroup:
      return {"tilemoeGroup*", "group"};
    default:
      return {"int64_t", "i"};
  }
}

std::string default_note(const AttrDef& attr, const Scope& scope) {
  if (!attr.fallback) return "";
  if (attr.type == AttrType::kGroup) return " It may be null.";
  const tilemoeAttr value = default_of(attr, scope);
  if (attr.type == AttrType::kDType) return concat(" Default: ", dtype_name(value.i), '.');
  if (attr.type == AttrType::kChoice) return concat(" Default: ", value.s, '.');
  return concat(" Default: ", attr.type == AttrType::kFloat ? concat(value.f) : concat(value.i),
                '.');
}

// The pair of C functions for one version of an op: tilemoeOp…, tilemoeOpV2… and so on.
class EntryPoints {
 public:
  EntryPoints(const Definition& def, int version) : def_(def), version_(version) {}

  void declare(std::ostream& out) const {
    out << "\n/* " << def_.summary << " */\nTILEMOE_API " << plan_prototype() << ";\nTILEMOE_API "
        << launch_prototype() << ";\n";
  }

  void define(std::ostream& out) const {
    out << '\n' << plan_prototype() << " {\n  const tilemoeTensor* const _tensors[] = {";
    for (const TensorDef& tensor : def_.tensors) {
      if (tensor.since <= version_) out << tensor.name << ", ";
    }
    out << "};\n  const tilemoeAttr _attrs[] = {";
    for (const AttrDef& attr : def_.attrs) {
      if (attr.since <= version_) out << "{." << c_attr(attr).member << " = " << attr.name << "}, ";
    }
    out << "{}};\n  return tilemoeGetWorkspaceSize(\"" << def_.name << suffix(".v")
        << "\", _tensors, _attrs, workspace_bytes, executor);\n}\n\n"
        << launch_prototype() << " {\n  return tilemoeLaunch(\"" << def_.name
        << "\", workspace, workspace_bytes, executor, stream);\n}\n";
  }

 private:
  std::string suffix(const char* mark) const { return version_ == 1 ? "" : concat(mark, version_); }

  std::string function() const {
    return concat("tilemoeStatus tilemoe", camel(def_.name), suffix("V"));
  }

  void write_tensors(std::ostream& out, size_t begin, size_t end) const {
    for (size_t i = begin; i < end; ++i) {
      const TensorDef& tensor = def_.tensors[i];
      if (tensor.since > version_) continue;
      out << "    const tilemoeTensor* " << tensor.name << ", /* "
          << (i < def_.input_count ? "in " : "out ") << tensor.type
          << (tensor.when ? " if " + tensor.when->text() : "")
          << (tensor.presence >= 0 || tensor.since > 1 ? ", or null" : "") << " */\n";
    }
  }

  std::string plan_prototype() const {
    std::ostringstream out;
    out << function() << "GetWorkspaceSize(\n";
    write_tensors(out, 0, def_.input_count);
    for (const AttrDef& attr : def_.attrs) {
      if (attr.since > version_) continue;
      out << "    " << c_attr(attr).type << ' ' << attr.name << ", /* " << attr.doc
          << (attr.choices.empty() ? "" : " One of: " + join(attr.choices) + '.')
          << default_note(attr, def_.scope) << " */\n";
    }
    write_tensors(out, def_.input_count, def_.tensors.size());
    out << "    uint64_t* workspace_bytes, tilemoeExecutor** executor)";
    return out.str();
  }

  std::string launch_prototype() const {
    return function() +
           "(\n    void* workspace, uint64_t workspace_bytes, tilemoeExecutor* executor, "
           "tilemoeStream stream)";
  }

  const Definition& def_;
  int version_;
};

std::vector<EntryPoints> entry_points(const std::vector<Source>& sources) {
  std::vector<EntryPoints> all;
  for (const auto& [def, yaml, included] : sources) {
    for (int version = 1; version <= def.version; ++version) all.emplace_back(def, version);
  }
  return all;
}

std::string c_header(const std::vector<Source>& sources) {
  std::ostringstream out;
  out << kBanner
      << "#ifndef TILEMOE_OPS_H_\n#define TILEMOE_OPS_H_\n\n#include \"tilemoe/core.h\"\n";
  for (const EntryPoints& pair : entry_points(sources)) pair.declare(out);
  out << "\n#endif\n";
  return out.str();
}

std::string collectives_header(const std::vector<Source>& sources) {
  std::string values = "kNone";
  std::string names = "\"\"";
  for (const auto& [def, yaml, included] : sources) {
    if (def.group_attr < 0) continue;
    values += ", k" + camel(def.name);
    names += concat(", \"", def.name, '"');
  }
  return concat(kBanner, "#pragma once\n\n#include <array>\n#include <cstdint>\n\n",
                "namespace tilemoe {\n\nenum class Collective : int32_t {", values,
                "};\n\ninline constexpr std::array kCollectiveNames{", names,
                "};\n\n}  // namespace tilemoe\n");
}

void write_table_row(const Source& source, std::ostream& out) {
  const Definition& def = source.def;
  out << "    {\"" << def.name << ".yaml\", R\"definition(" << source.yaml
      << ")definition\",\n     {";
  for (const auto& [path, yaml] : source.included)
    out << "{\"" << path << "\", R\"definition(" << yaml << ")definition\"}, ";
  out << "},\n     [](const int64_t* slots, Plan& plan) {\n       using namespace ops::" << def.name
      << ";\n       tile({\n";
  for (size_t slot = 0; slot < def.scope.symbols.size(); ++slot) {
    const Symbol& symbol = def.scope.symbols[slot];
    out << "           ." << symbol.name << " = "
        << (symbol.kind == Kind::kFloat ? "std::bit_cast<" : "static_cast<")
        << host_type(symbol, def) << ">(slots[" << slot << "]),\n";
  }
  out << "       }, plan);\n     }},\n";
}

std::string c_source(const std::vector<Source>& sources) {
  std::ostringstream out;
  out << kBanner
      << "#include \"tilemoe/ops.h\"\n\n#include <bit>\n\n#include \"op_host/registry.h\"\n";
  for (const Source& source : sources)
    out << "#include \"generated/" << source.def.name << ".h\"\n";
  for (const EntryPoints& pair : entry_points(sources)) pair.define(out);
  out << "\nstd::span<const tilemoe::EmbeddedOp> tilemoe::embedded_ops() {\n  static const "
         "EmbeddedOp kOps[] = {\n";
  for (const Source& source : sources) write_table_row(source, out);
  out << "  };\n  return kOps;\n}\n";
  return out.str();
}

Source read_source(const fs::path& file) {
  Source source{.yaml = read_file(file)};
  const auto read_include = [&](const std::string& path) -> std::optional<std::string> {
    if (!fs::is_regular_file(file.parent_path() / path)) return std::nullopt;
    return source.included[path] = read_file(file.parent_path() / path);
  };
  source.def = parse_definition(file, source.yaml, read_include);
  return source;
}

void generate(const fs::path& directory, const std::vector<std::string>& files) {
  std::vector<Source> sources;
  for (const std::string& file : files) {
    const Source source = read_source(file);
    const Definition& def = source.def;
    if (std::ranges::any_of(sources,
                            [&](const Source& other) { return other.def.name == def.name; })) {
      fail(Status::kInvalidDefinition, file, ":1: op '", def.name, "' is defined twice");
    }
    sources.push_back(source);
  }
  for (const auto& [def, yaml, included] : sources)
    write_file(directory / "generated" / (def.name + ".h"), op_header(def));
  write_file(directory / "collectives.h", collectives_header(sources));
  write_file(directory / "tilemoe/ops.h", c_header(sources));
  write_file(directory / "ops.cpp", c_source(sources));
}

}  // namespace
}  // namespace tilemoe

int main(int argc, char** argv) try {
  if (argc < 3) tilemoe::refuse("usage: tilemoe_opgen OUT_DIR DEFINITION...");
  tilemoe::generate(argv[1], {argv + 2, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
