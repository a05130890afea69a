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
                                         register_packed_key<kHopperPackedMedium>(),
                                         register_packed_key<kHopperPackedWide>()};

template <int kIndex>
RegisterForKey register_widening() {
  constexpr Widening kWidening = kWidenings[kIndex];
  constexpr bool kFp8 = kWidening.dtype == DType::kFloat8E4M3Fn;
  constexpr int32_t kKey = kFp8 ? kHopperPackedFp8 : kHopperPackedWide;
  using Wide = std::conditional_t<kWidening.dtype == DType::kBFloat16, BFloat16, Half>;
  using Consumer = PackedConsumer<kKey, std::conditional_t<kFp8, Float8Fn, Wide>,
                                  Dequantizer<Wide, kWidening.format, kWidening.groups>>;
  return {kKey, {{kPackedUsual + kIndex, kernel_entry<gemm_sm90<kKey, Consumer>>()}}};
}

const auto kWideningKernels = []<int... kIndices>(std::integer_sequence<int, kIndices...>) {
  return std::array{register_widening<kIndices>()...};
}(std::make_integer_sequence<int, std::size(kWidenings)>{});

}  // namespace
}  // namespace tilemoe::gemm

#endif
