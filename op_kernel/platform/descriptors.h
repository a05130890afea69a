// How TMA and wgmma are told of rows in memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tilemoe::hopper {

inline constexpr int kWarpgroupThreads = 128;

inline constexpr int kRowBytes = 128;  // In shared memory.
inline constexpr int kMmaKBytes = 32;  // The k of one wgmma.
inline constexpr int kMmasPerRow = kRowBytes / kMmaKBytes;
inline constexpr int kBoxSide = kRowBytes / 2;

// A 2D tensor of bytes in global memory, for a tensor map. The address and the pitch are multiples
// of 16.
struct Rows {
  const std::byte* data;
  uint64_t pitch;
  uint32_t bytes;
  uint32_t count;
  uint32_t box_rows;  // Those that one TMA load takes, at most 256,
  bool half_width;    // and whether it takes only 64 bytes of each, under the 64-byte swizzle.
};

// Rows in shared memory under the 128-byte swizzle, from a multiple of 1,024 bytes on.
template <bool kTransposed = false>
struct Swizzled {
  uint32_t start;  // In units of 16 bytes.

  static constexpr Swizzled at(uint32_t shared_address) {
    return {shared_address % (1 << 18) / 16};
  }
  constexpr Swizzled from_row(int row) const { return {start + row * (kRowBytes / 16)}; }

  // wgmma's shared-memory matrix descriptor, for the given one of a k-block's kMmasPerRow.
  constexpr uint64_t describe(int mma) const {
    constexpr uint64_t kBetweenEights = uint64_t{8 * kRowBytes / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kBetweenEights | (start + mma * kMmaKBytes / 16);
  }
};

// An operand of 16 bits that is MN-major. It lies in boxes of kBoxSide rows, in which a row has one
// k, and kBoxSide elements of m or n; or half as many, under the 64-byte swizzle.
template <>
struct Swizzled<true> {
  Swizzled<> place;
  bool half_width = false;

  constexpr uint64_t describe(int mma) const {
    const uint32_t row = (half_width ? kRowBytes / 2 : kRowBytes) / 16;
    const uint64_t swizzle = half_width ? 2 : 1;
    const uint64_t between_eights = 8 * row;
    const uint32_t between_boxes = kBoxSide * row;
    return swizzle << 62 | between_eights << 32 | between_boxes << 16 |
           (place.start + mma * kMmaKBytes / 2 * row);
  }
};

}  // namespace tilemoe::hopper
