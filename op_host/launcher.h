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

// An op's generated Tensors struct: a word for each pointer, and two for a Strided's strides.
using TensorWords = std::array<int64_t, 3 * kMaxTensors>;

class Launcher {
 public:
  // Throws kInvalidDefinition if a kernel is missing, or an appended op's tensors do not fit it.
  Launcher(const Device& device, const Op& op, const Plan& plan);

  // Enqueues every round of `plan`, which must equal the one that the launcher was made from.
  void launch(const Plan& plan, const TensorWords& tensors, Context context, void* stream) const;

 private:
  // How one word of an appended op's tensors is found at launch.
  struct WordSource {
    enum Kind { kConstant, kOuterWord, kWorkspace };

    Kind kind = kConstant;
    int64_t value = 0;  // The word itself, its index in the appending op's, or an offset.
  };

  static std::vector<WordSource> word_sources(const Op& outer, const Op& inner,
                                              const std::vector<TensorSource>& given);

  const Device* device_;
  std::array<const Kernel*, Plan::kMaxLaunches> kernels_{};
  std::vector<Launcher> appended_;
  std::vector<WordSource> sources_;  // Empty unless this is an appended op's launcher.
};

}  // namespace tilemoe
