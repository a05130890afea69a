// The settings under which a layer's ranks must run each other's tokens. They travel in the
// signature of its dispatch, as GroupShape::layer_settings.
#pragma once

#include <cstdint>

#include "tiling/exchange/window.h"

namespace tilemoe::ops::moe_layer {

struct Settings {
  bool invariant;
  bool overlap;
  bool weight_on_input;
  uint8_t activation;  // Its number among moe_layer's choices, below 32.
  uint16_t constants;  // A digest of the activation's, in 14 bits.

  // Bit 0 is always set, since 0 would match any settings.
  constexpr int32_t word() const {
    return (1 | int32_t{invariant} << 1 | int32_t{overlap} << 2 | int32_t{weight_on_input} << 3 |
            activation << 4 | constants << 9)
           << kOwnVariantBits;
  }

  static constexpr Settings of(int64_t variant) {
    const int64_t bits = variant >> kOwnVariantBits;
    return {(bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0, static_cast<uint8_t>(bits >> 4 & 31),
            static_cast<uint16_t>(bits >> 9)};
  }
};

}  // namespace tilemoe::ops::moe_layer
