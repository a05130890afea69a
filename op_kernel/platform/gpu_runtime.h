// HIP's runtime API on either vendor, with its errors as exceptions.
#pragma once

#include "tiling/error.h"

#ifdef __HIP_PLATFORM_AMD__
#include "op_kernel/platform/amd/runtime.h"
#else
#include "op_kernel/platform/nvidia/runtime.h"
#endif

namespace tilemoe {

using vendor::OnDevice;

inline void check(hipError_t error, const char* doing, Status status = Status::kRuntime) {
  if (error == hipSuccess) return;
  static_cast<void>(hipGetLastError());  // Or the caller's next check of its own would find it.
  fail(status, doing, " failed: ", hipGetErrorString(error));
}

inline hipStream_t native(void* stream) { return static_cast<hipStream_t>(stream); }

}  // namespace tilemoe
