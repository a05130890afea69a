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
  uint32_t box_rows;  // Those that one TMA load takes, at most 256.
};

// Rows in shared memory under the 128-byte swizzle, from a multiple of 1,024 bytes on.
//
// With kTransposed, an operand of 16 bits is MN-major. It lies in boxes of kBoxSide × kBoxSide
// elements, one for each kBoxSide of its m or n, in which a row of 128 bytes has one k.
template <bool kTransposed = false>
struct Swizzled {
  uint32_t start;  // In units of 16 bytes.

  static constexpr Swizzled at(uint32_t shared_address) {
    return {shared_address % (1 << 18) / 16};
  }
  constexpr Swizzled from_row(int row) const { return {start + row * (kRowBytes / 16)}; }

  // wgmma's shared-memory matrix descriptor, for the given one of a k-block's kMmasPerRow.
  constexpr uint64_t describe(int mma) const {
    constexpr uint64_t kBetweenBoxes = kTransposed ? (kBoxSide * kRowBytes / 16) << 16 : 0;
    constexpr uint64_t kBetweenEights = uint64_t{8 * kRowBytes / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr int kBetweenMmas = kTransposed ? kMmaKBytes / 2 * kRowBytes : kMmaKBytes;
    return kSwizzle128 | kBetweenEights | kBetweenBoxes | (start + mma * kBetweenMmas / 16);
  }
};

}  // namespace tilemoe::hopper
