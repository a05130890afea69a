// The grouped GEMM on Hopper's TMA and wgmma, for packed weights.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/consumer_packed.h"
#include "op_kernel/gemm/sm90/kernel.h"

namespace tilemoe::gemm {
namespace {

template <int32_t kKey>
RegisterForKey register_packed_key() {
  return {kKey,
          {{kPackedBf16, kernel_entry<gemm_sm90<kKey, PackedConsumer<kKey, BFloat16>>>()},
           {kPackedFp16, kernel_entry<gemm_sm90<kKey, PackedConsumer<kKey, Half>>>()}}};
}

const RegisterForKey kPackedKernels[] = {register_packed_key<kHopperPackedNarrow>(),
                                         register_packed_key<kHopperPackedWide>()};

}  // namespace
}  // namespace tilemoe::gemm

#endif
