// The types that every platform's primitives work on.
#pragma once

#include <cstdint>

namespace tilemoe {

inline constexpr int kLineBytes = 128;  // Of L2.

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// OCP's e4m3fn, as on NVIDIA and gfx950.
struct Float8Fn {
  static constexpr uint32_t kBias = 7;
  static constexpr float kLargest = 448.0F;
  static constexpr uint32_t kNan = 0x7f;
  static constexpr bool kHasNegativeZero = true;
  uint8_t bits;
};

// e4m3fnuz, as on gfx942.
struct Float8Fnuz {
  static constexpr uint32_t kBias = 8;
  static constexpr float kLargest = 240.0F;
  static constexpr uint32_t kNan = 0x80;
  static constexpr bool kHasNegativeZero = false;
  uint8_t bits;
};

// From the bits of a float to nearest even, for chips that have no instruction for it.
constexpr uint32_t round_to_bfloat16(uint32_t bits) {
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The widest access that a lane makes.
struct alignas(16) Word {
  uint32_t parts[4];
};

}  // namespace tilemoe
