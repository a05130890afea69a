// As much of a HIP runtime as tilemoe asks before it refuses one. Its card is MOCK_CARD, for which
// no kernel loads.
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>

hipError_t hipRuntimeGetVersion(int* version) {
  *version = 99 * 10'000'000 + 1 * 100'000;
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  *count = 1;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int /*device*/) {
  std::snprintf(properties->name, sizeof(properties->name), "A mock card");
  std::snprintf(properties->gcnArchName, sizeof(properties->gcnArchName), "%s:sramecc+:xnack-",
                std::getenv("MOCK_CARD"));
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* /*id*/, int /*length*/, int /*device*/) { return hipSuccess; }

hipError_t hipFuncGetAttributes(hipFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return hipErrorInvalidKernelFile;
}
