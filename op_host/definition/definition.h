// An op's definition, parsed from op_host/defs/<op>.yaml. docs/adding-an-op.md gives the grammar.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "op_host/definition/expression.h"
#include "tilemoe/core.h"
#include "tiling/dtype.h"

namespace tilemoe {

inline constexpr size_t kMaxTensors = 32;
inline constexpr size_t kMaxAttrs = 40;
inline constexpr size_t kMaxSymbols = 128;
inline constexpr size_t kMaxDims = 6;

// The names that a `group` attribute brings, in the order of their slots.
inline constexpr std::array<std::string_view, 7> kGroupSymbols{
    "rank", "rank_size", "max_tokens", "max_row_bytes", "max_topk", "max_scales", "ll_max_tokens"};

// A dtype that the first input to name it decides.
struct TypeVariable {
  std::string name;
  int slot;
  std::vector<DType> allowed;
};

enum class Strides { kContiguous, kRows, kAny };

struct Dim {
  Expression size;
  int binds = -1;  // The slot that this dim decides, unless an earlier input has.
};

struct TensorDef {
  std::string name;
  std::string doc;
  std::string type;  // As written: "Row[T, H]".
  Expression dtype;
  int type_variable = -1;  // Its index, if the dtype is one.
  std::vector<Dim> dims;
  Strides strides = Strides::kContiguous;
  bool written = false;            // An output, or a mutable input.
  int presence = -1;               // For an optional input, the slot of has(name).
  int transposed = -1;             // For a transposable input, the slot of <name>_transposed.
  std::optional<Expression> when;  // For an output that not every call has.
  int in_place = -1;               // For an output, the input whose rows it may overwrite.
  int since = 1;                   // The version of the op that brought it.

  // Whether a call may lack it. An output that came later is written only if the caller gives it.
  bool may_be_absent() const { return presence >= 0 || when.has_value() || since > 1; }
};

enum class AttrType { kInt, kFloat, kBool, kDType, kChoice, kGroup };

inline constexpr std::array<std::string_view, 6> kAttrTypeNames{"int",   "float",  "bool",
                                                                "dtype", "choice", "group"};

struct AttrDef {
  std::string name;
  std::string doc;
  AttrType type = AttrType::kInt;
  int slot = 0;  // A group fills one slot for each of kGroupSymbols.
  std::vector<std::string> choices;
  // The default, as its slot holds it: a float as its bits. An optional group has 0, for none.
  std::optional<int64_t> fallback;
  bool symbolic = false;  // Whether a traced graph may leave this integer open.
  int since = 1;
};

struct Let {
  std::string name;
  int slot;
  Expression value;
};

struct Requirement {
  Expression condition;
  Message message;
  int last_symbol;
};

struct KeyDef {
  int32_t key;
  std::string name;
  std::string doc;
  std::string kernels;  // The name that its kernels are registered under: the op's, or a family's.
  std::optional<Expression> when;
};

using TextPairs = std::vector<std::pair<std::string, std::string>>;

// A call of another op. Only a front end, which has all definitions, can resolve its names.
struct CallDef {
  std::string op;
  TextPairs with;   // An argument, and the expression for it.
  TextPairs gives;  // An output, and its name from then on.
  std::optional<std::string> when;
};

struct GradientDef {
  std::vector<std::string> constant;  // Inputs that no output's value varies with.
  TextPairs requirements;             // A condition, and its message.
  std::vector<CallDef> forward;
  std::vector<CallDef> backward;
};

struct Definition {
  std::string name;
  std::string summary;
  std::string doc;
  int version = 1;  // The latest. Each one appends to the inputs, the attributes and the outputs.
  Scope scope;
  std::vector<TypeVariable> types;
  std::vector<TensorDef> tensors;  // Inputs, then outputs.
  size_t input_count = 0;
  size_t returned_count = 0;  // Version 1's outputs, which front ends return.
  std::vector<AttrDef> attrs;
  int group_attr = -1;
  std::vector<Let> lets;
  std::vector<Requirement> requirements;
  std::vector<KeyDef> keys;
  std::optional<GradientDef> gradient;
};

// An attribute's default, with a choice as its text.
tilemoeAttr default_of(const AttrDef& attr, const Scope& scope);

// The text of a file that a definition includes, by its path as written there; or nothing.
using IncludeReader = std::function<std::optional<std::string>(const std::string& path)>;

// Throws kInvalidDefinition with "<file>:<line>: <cause>".
Definition parse_definition(const std::string& file, std::string_view yaml,
                            const IncludeReader& read_include = {});

}  // namespace tilemoe
