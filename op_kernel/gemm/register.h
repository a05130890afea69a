// Registers the GEMM, and the kernels around it, for the keys that say `kernels: experts`.
// All of them may start early (PDL).
#pragma once

#include <initializer_list>

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/has_hopper.h"
#include "tiling/gemm/configs.h"

namespace tilemoe::gemm {

struct StageKernel {
  int32_t stage;
  const void* entry;
};

struct RegisterForKey {
  RegisterForKey(int32_t key, std::initializer_list<StageKernel> kernels) {
    const bool sm90 = config_of(key).chip == Chip::kSm90;
    if (sm90 && !TILEMOE_HAS_HOPPER) return;
    for (const auto& [stage, entry] : kernels)
      kernel_table().push_back({"experts", key, stage, entry, sm90 ? hopper::kArch : 0, true});
  }
};

struct RegisterForChip {
  RegisterForChip(Chip chip, std::initializer_list<StageKernel> kernels) {
    for (const Config& config : kConfigs) {
      if (config.chip == chip) RegisterForKey(config.key, kernels);
    }
  }
};

struct RegisterForEveryKey {
  RegisterForEveryKey(std::initializer_list<StageKernel> kernels) {
    for (const Config& config : kConfigs) RegisterForKey(config.key, kernels);
  }
};

}  // namespace tilemoe::gemm
