// PyTorch schemas, from op definitions. All take version 1's inputs and attributes, a tiling key,
// and last, with defaults, whatever came later.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "op_host/definition/definition.h"

namespace tilemoe {

// A boxed kernel is a bare function pointer, so each op needs functions of its own.
inline constexpr size_t kMaxOps = 128;

// One argument of a schema: the definition's tensor or attribute of that index, or the tiling key.
struct Argument {
  enum Kind : uint8_t { kTensor, kAttr, kKey };

  Kind kind;
  size_t index = 0;
};

enum class Overload : uint8_t {
  kReturning,  // `op` returns version 1's outputs; None for those that a call lacks.
  kFilling,    // `op.out` takes its outputs and fills them.
  kPartial,    // tilemoe_partial::op fills those that it is given, and returns the rest of version
               // 1's.
};

inline constexpr std::array kOverloads{Overload::kReturning, Overload::kFilling,
                                       Overload::kPartial};

// Only an op with later outputs has kPartial, which gives them without a caller's allocating all.
bool has_overload(const Definition& def, Overload overload);

inline bool is_optional(const Definition& def, size_t tensor, Overload overload) {
  return def.tensors[tensor].may_be_absent() ||
         (overload == Overload::kPartial && tensor >= def.input_count);
}

std::vector<Argument> schema_arguments(const Definition& def, Overload overload);

std::string overload_name(const Definition& def, Overload overload);
std::string schema(const Definition& def, Overload overload);

}  // namespace tilemoe
