// The grouped GEMM on Hopper's TMA and wgmma, for 16-bit weights in tiles of any height.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/consumer_tall.h"
#include "op_kernel/gemm/sm90/kernel.h"

namespace tilemoe::gemm {
namespace {

const RegisterForKey kHopperTallKernels(
    kHopperTall, {{kGemmBf16, kernel_entry<gemm_sm90<kHopperTall, TallConsumer<BFloat16>>>()},
                  {kGemmFp16, kernel_entry<gemm_sm90<kHopperTall, TallConsumer<Half>>>()}});

}  // namespace
}  // namespace tilemoe::gemm

#endif
