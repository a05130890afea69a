// The table of (op, tiling key, stage) → kernel. Each op's file adds its own rows. In place of an
// op's name there may be one that tiling keys give as their `kernels`.
#pragma once

#include <initializer_list>
#include <vector>

#include "tiling/runtime/backend.h"

namespace tilemoe {

inline std::vector<Kernel>& kernel_table() {
  static auto& table = *new std::vector<Kernel>;
  return table;
}

struct RegisterKernels {
  struct Row {
    int32_t key;
    const void* entry;
    int32_t stage = 0;
  };

  RegisterKernels(const char* op, std::initializer_list<Row> rows, bool early = false) {
    for (const Row& row : rows)
      kernel_table().push_back({op, row.key, row.stage, row.entry, 0, early});
  }
};

// For kernels that may start early (PDL), and whose every thread calls grid::await_previous().
struct RegisterEarlyKernels : RegisterKernels {
  RegisterEarlyKernels(const char* op, std::initializer_list<Row> rows)
      : RegisterKernels(op, rows, true) {}
};

}  // namespace tilemoe
