// The ops that were built into the library.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>

#include "op_host/definition/definition.h"
#include "tiling/plan.h"

namespace tilemoe {

// Calls an op's tiling function with the values of its symbols.
using TileFunction = void (*)(const int64_t* slots, Plan& plan);

struct EmbeddedOp {
  const char* file;
  std::string_view yaml;
  std::map<std::string_view, std::string_view> included;  // Each file's text, by its path.
  TileFunction tile;
};

// Generated.
std::span<const EmbeddedOp> embedded_ops();

struct Op : Definition {
  TileFunction tile;

  // The name that the kernels of `key` are registered under; empty if the op has no such key.
  std::string_view kernels_of(int32_t key) const;
};

std::span<const Op> all_ops();
const Op& find_op(std::string_view name);

}  // namespace tilemoe
