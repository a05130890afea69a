// Hopper's wide GEMM for training, which also saves z. In one source with the kernels of inference,
// it would change how those are compiled.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/consumer_wide.h"
#include "op_kernel/gemm/sm90/kernel.h"

namespace tilemoe::gemm {
namespace {

template <bool kTransposed>
const void* saving() {
  return kernel_entry<gemm_sm90<kHopperWide, WideConsumer<void, Extras::kSaving, kTransposed>>>();
}

const RegisterForKey kSavingKernels(kHopperWide, {
                                                     {kGemmSaving, saving<false>()},
                                                     {kGemmSavingTransposed, saving<true>()},
                                                 });

}  // namespace
}  // namespace tilemoe::gemm

#endif
