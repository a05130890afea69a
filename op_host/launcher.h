// A plan's launches with their kernels looked up, those of appended ops included.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "op_host/device.h"
#include "op_host/registry.h"
#include "tiling/arguments.h"
#include "tiling/plan.h"

namespace tilemoe {

namespace internode {
class Rail;
}

// An op's generated Tensors struct: a word for each pointer, and two for a Strided's strides.
using TensorWords = std::array<int64_t, 3 * kMaxTensors>;

class Launcher {
 public:
  // Throws kInvalidDefinition if a kernel is missing.
  Launcher(const Device& device, const Op& op, const Plan& plan);
  Launcher(const Device& device, const Op& op, const Plan& plan, const GroupShape* group);

  // Enqueues every round of `plan`, which must equal the one that the launcher was made from.
  // A plan that crosses nodes needs its group's rail.
  void launch(const Plan& plan, const TensorWords& tensors, Context context, void* stream,
              internode::Rail* rail = nullptr) const;

 private:
  bool forks(const Plan& plan, void* stream) const;
  void launch_crossing(const Plan& plan, const TensorWords& tensors, Context context, void* stream,
                       internode::Rail& rail) const;
  TensorWords words_of(const Plan::Appended& call, const Op& callee, const TensorWords& own,
                       const Context& context) const;

  const Device* device_;
  const Op* op_;
  bool shares_queues_;  // With peers that are streams of the same device.
  std::array<const Kernel*, Plan::kMaxLaunches> kernels_{};
  std::vector<Launcher> appended_;
};

}  // namespace tilemoe
