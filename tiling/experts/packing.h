// The packing of a call whose definition includes common/packed.yaml.
#pragma once

#include "tiling/gemm/packed.h"

namespace tilemoe::experts {

template <class Call>
gemm::Packing packing_of(const Call& call) {
  // An op numbers the choices of all its attributes together, so these start anywhere.
  using Choice = decltype(call.weight_format);
  constexpr auto kFormatOf = [](Choice choice) {
    return static_cast<gemm::WeightFormat>(static_cast<int32_t>(choice) -
                                           static_cast<int32_t>(Choice::kMxfp4) + 1);
  };
  static_assert(kFormatOf(Choice::kMxfp4) == gemm::WeightFormat::kMxfp4 &&
                kFormatOf(Choice::kMxfp8) == gemm::WeightFormat::kMxfp8);
  return {kFormatOf(call.weight_format), static_cast<int32_t>(call.scale_group)};
}

}  // namespace tilemoe::experts
