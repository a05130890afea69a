// PyTorch schemas, from op definitions. Both take version 1's inputs and attributes, a tiling key,
// and last, with defaults, whatever came later.
#pragma once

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

std::vector<Argument> schema_arguments(const Definition& def, bool with_outputs);

// `op`, which returns version 1's outputs; None for those that a call lacks.
std::string returning_schema(const Definition& def);

// `op.out`, which takes its outputs and fills them.
std::string filling_schema(const Definition& def);

}  // namespace tilemoe
