// Hopper's wide GEMMs for training: those that also save z, and the plain one on a transposed B. In
// one source with the kernels of inference, they would change how those are compiled.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/consumer_wide.h"
#include "op_kernel/gemm/sm90/kernel.h"

namespace tilemoe::gemm {
namespace {

template <Extras kExtras, bool kTransposed>
const void* wide() {
  return kernel_entry<gemm_sm90<kHopperWide, WideConsumer<void, kExtras, kTransposed>>>();
}

const RegisterForKey kSavingKernels(kHopperWide,
                                    {
                                        {kGemmSaving, wide<Extras::kSaving, false>()},
                                        {kGemmSavingTransposed, wide<Extras::kSaving, true>()},
                                        {kGemmSavingSwiglu, wide<Extras::kSavingSwiglu, false>()},
                                        {kGemmTransposedPlain, wide<Extras::kNone, true>()},
                                    });

}  // namespace
}  // namespace tilemoe::gemm

#endif
