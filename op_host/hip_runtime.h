// A process must have one HIP runtime: a second could not use the first's streams.
#pragma once

#include <string>

namespace tilemoe {

// Throws kUnavailable if the process has a HIP runtime, such as PyTorch's, and loading AMD's
// kernels would bring in another.
void check_hip_runtime();

// What to tell someone whose HIP runtime does not fit the build.
std::string hip_runtime_advice();

}  // namespace tilemoe
