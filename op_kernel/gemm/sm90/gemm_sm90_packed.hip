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
          {{kGemmBf16, kernel_entry<gemm_sm90<kKey, PackedConsumer<kKey, BFloat16>>>()},
           {kGemmFp16, kernel_entry<gemm_sm90<kKey, PackedConsumer<kKey, Half>>>()}}};
}

const RegisterForKey kPackedKernels[] = {
    register_packed_key<kHopperPackedNarrow>(), register_packed_key<kHopperPackedThin>(),
    register_packed_key<kHopperPackedShort>(), register_packed_key<kHopperPackedMedium>(),
    register_packed_key<kHopperPackedWide>()};

template <int kIndex>
StageKernel usual_kernel() {
  constexpr Widening kWidening = kUsualWidenings[kIndex];
  using T = std::conditional_t<kWidening.dtype == DType::kFloat16, Half, BFloat16>;
  using Consumer =
      PackedConsumer<kHopperPackedWide, T, Dequantizer<T, kWidening.format, kWidening.groups>>;
  return {kPackedUsual + kIndex, kernel_entry<gemm_sm90<kHopperPackedWide, Consumer>>()};
}

template <int... kIndices>
RegisterForKey register_usual(std::integer_sequence<int, kIndices...> /*indices*/) {
  return {kHopperPackedWide, {usual_kernel<kIndices>()...}};
}

const RegisterForKey kUsualKernels =
    register_usual(std::make_integer_sequence<int, std::size(kUsualWidenings)>{});

}  // namespace
}  // namespace tilemoe::gemm

#endif
