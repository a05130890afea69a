#include "op_host/hip_runtime.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "tiling/error.h"

// The runtime that AMD's kernels are linked to. A build without them never asks.
#ifndef TILEMOE_HIP_SONAME
#define TILEMOE_HIP_SONAME "libamdhip64.so"
#endif

namespace tilemoe {
namespace {

// Its path, or nothing.
std::string loaded_runtime() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        if (!std::filesystem::path(library->dlpi_name)
                 .filename()
                 .string()
                 .starts_with("libamdhip64"))
          return 0;
        *static_cast<std::string*>(found) = library->dlpi_name;
        return 1;
      },
      &path);
  return path;
}

// As "HIP 6.3", which is how torch.version.hip begins.
std::string version_of(const std::string& path) {
  void* runtime = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* query = runtime == nullptr ? nullptr : dlsym(runtime, "hipRuntimeGetVersion");
  int version = 0;
  if (query == nullptr || reinterpret_cast<int (*)(int*)>(query)(&version) != 0) return "HIP";
  return concat("HIP ", version / 10'000'000, '.', version / 100'000 % 100);
}

}  // namespace

void check_hip_runtime() {
  const std::string loaded = loaded_runtime();
  if (loaded.empty() || dlopen(TILEMOE_HIP_SONAME, RTLD_LAZY | RTLD_NOLOAD) != nullptr) return;
  fail(Status::kUnavailable, "this process runs ", version_of(loaded), " from ", loaded,
       ", and a second runtime could not use its streams; ", hip_runtime_advice());
}

std::string hip_runtime_advice() {
  return "AMD's kernels were built for " TILEMOE_HIP_SONAME
         ", so for another major version of HIP, rebuild with ROCM_PATH set to its ROCm";
}

}  // namespace tilemoe
