// The grouped GEMM on Hopper's TMA and wgmma, for plain weights.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/consumer_narrow.h"
#include "op_kernel/gemm/sm90/consumer_wide.h"
#include "op_kernel/gemm/sm90/kernel.h"

namespace tilemoe::gemm {
namespace {

template <int32_t kKey>
RegisterForKey register_narrow_key() {
  return {kKey,
          {{kGemm, kernel_entry<gemm_sm90<kKey, NarrowConsumer<kKey, false>>>()},
           {kGemmTransposed, kernel_entry<gemm_sm90<kKey, NarrowConsumer<kKey, true>>>()}}};
}

template <class Scaled, Extras kExtras, bool kTransposed = false>
const void* wide() {
  return kernel_entry<gemm_sm90<kHopperWide, WideConsumer<Scaled, kExtras, kTransposed>>>();
}

const RegisterForKey kHopperNarrowKernels[] = {register_narrow_key<kHopperNarrow>(),
                                               register_narrow_key<kHopperNarrowTransposed>()};

const RegisterForKey kHopperWideKernels(kHopperWide,
                                        {
                                            {kGemm, wide<void, Extras::kAll>()},
                                            {kGemmSwiglu, wide<void, Extras::kSwiglu>()},
                                            {kGemmTransposed, wide<void, Extras::kAll, true>()},
                                            {kFirstFp8, wide<Float8Fn, Extras::kAll>()},
                                            {kFirstFp8Swiglu, wide<Float8Fn, Extras::kSwiglu>()},
                                            {kSecondFp8, wide<Float8Fn, Extras::kScales>()},
                                            {kSecondFp8Plain, wide<Float8Fn, Extras::kNone>()},
                                            {kFirstInt8, wide<int8_t, Extras::kAll>()},
                                            {kSecondInt8, wide<int8_t, Extras::kScales>()},
                                        });

}  // namespace
}  // namespace tilemoe::gemm

#endif
