// How TMA and wgmma are told of rows in memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "op_kernel/platform/types.h"

namespace tilemoe::hopper {

inline constexpr int kWarpgroupThreads = 128;

inline constexpr int kRowBytes = 128;  // In shared memory.
inline constexpr int kMmaKBytes = 32;  // The k of one wgmma.
inline constexpr int kMmasPerRow = kRowBytes / kMmaKBytes;
inline constexpr int kBoxSide = kRowBytes / 2;

// A dimension of a tensor of bytes in global memory, for a tensor map. They are listed from the
// innermost, whose box is kRowBytes. The others' strides and the address are multiples of 16.
struct Dimension {
  uint32_t size;
  uint32_t box = 1;  // What one TMA load takes, at most 256.
  uint64_t stride = 1;
};

// A lane's part of its warp's rows of a box: for each 16 columns, eight accumulators in pairs.
struct BoxRows {
  Word fragments[4];
};

enum class Swizzle { kNone, k128 };

// Rows in shared memory under the 128-byte swizzle, from a multiple of 1,024 bytes on.
//
// With kTransposed, an operand of 16 bits is MN-major. It lies in boxes of kBoxSide × kBoxSide
// elements, one for each kBoxSide of its m or n, in which a row of 128 bytes has one k.
//
// With `in_core_matrices` a k-major operand is not swizzled. Each 1,024 bytes still hold eight
// rows, but as eight core matrices, each of which has the same 16 bytes of all those rows.
template <bool kTransposed = false>
struct Swizzled {
  uint32_t start;  // In units of 16 bytes.
  bool in_core_matrices = false;

  static constexpr Swizzled at(uint32_t shared_address) {
    return {shared_address % (1 << 18) / 16};
  }
  constexpr Swizzled from_row(int row) const {
    return {start + row * (kRowBytes / 16), in_core_matrices};
  }
  constexpr Swizzled or_core_matrices(bool wanted) const { return {start, !kTransposed && wanted}; }

  // wgmma's shared-memory matrix descriptor, for the given one of a k-block's kMmasPerRow.
  constexpr uint64_t describe(int mma) const {
    constexpr uint32_t kLeading = (kTransposed ? kBoxSide * kRowBytes : kRowBytes) / 16 << 16;
    constexpr uint32_t kBetweenEights = 8 * kRowBytes / 16;
    constexpr uint32_t kSwizzle128 = 1U << 30;
    constexpr int kBetweenMmas = kTransposed ? kMmaKBytes / 2 * kRowBytes : kMmaKBytes;
    const uint32_t step = in_core_matrices ? 8 * kMmaKBytes / 16 : kBetweenMmas / 16;
    const uint32_t high = kBetweenEights | (in_core_matrices ? 0 : kSwizzle128);
    return uint64_t{high} << 32 | (kLeading + start + mma * step);
  }
};

}  // namespace tilemoe::hopper
