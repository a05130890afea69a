// The packed order, in which weights of 4 or 8 bits meet 16-bit activations. It is a stored format:
// a change to anything here needs a new kPackedVersion.
//
// An expert's rows are cut into panels of 32. A panel is one run of bytes, so that one bulk copy
// fetches any stretch of k, with its scales:
//
//   panel    a record for each k-block of 64 columns, the rows' float32 factors, a PanelTag
//   record   the codes, the scales by row and group, the zero points by pair of rows and group
//
// A weight is code × scale × factor, or (code - zero point) × scale × factor.
//
// Codes lie as an MMA's fragments want them. Of every 32 columns of a row, lane q of four has the
// pairs of columns 8j + 2q and 8j + 2q + 1, for j from 0 to 3. A pair has the same bits in both
// halves of a 32-bit part, so a shift and a mask turn it into two tiny 16-bit floats. A row's
// scales are stored as large as their type allows, and its factor makes up for that. One
// multiplication then both widens and scales a pair, however large or small the row's weights are.
#pragma once

#include <cstdint>

#include "tiling/arena.h"

namespace tilemoe::gemm {

inline constexpr int32_t kPackedVersion = 2;

// In the order of the choices of the ops' weight_format.
enum class WeightFormat : int32_t {
  kPlain,  // Not packed.
  kMxfp4,  // E2M1, with an E8M0 scale for 32 columns.
  kNvfp4,  // E2M1, with an E4M3 scale for 16.
  kInt4,   // The zero point is 8. This and the next three have float16 scales, or none.
  kUint4,  // With zero points.
  kInt8,   // Stored plus 128.
  kFp8,    // E4M3.
  kMxfp8,  // E4M3, with an E8M0 scale for 32 columns.
};

inline constexpr int32_t kPanelRows = 32;
inline constexpr int32_t kRecordColumns = 64;

// A row's largest E8M0 scale is stored as this byte, and its largest float16 scale with this
// exponent. E4M3 scales keep their bytes, but their signs are moved into the codes as well.
inline constexpr int32_t kTopE8M0 = 254;
inline constexpr int32_t kTopFloat16Exponent = 14;

// The bits of a half part that hold pair j's E2M1 code, from its sign down. The first three pairs
// are a shift away from a bfloat16's sign and lowest exponent. Integers take nibble j.
inline constexpr int32_t kE2M1Bits[4][4] = {
    {15, 8, 7, 6}, {12, 5, 4, 3}, {9, 2, 1, 0}, {14, 13, 11, 10}};

// Where a pair of codes lies in a record.
struct PairPlace {
  int32_t part;   // Of 32 bits.
  int32_t index;  // Among that part's four pairs, or in 8 bits its two: the low bytes come first.
};

struct Packing {
  WeightFormat format = WeightFormat::kPlain;
  int32_t group = 0;  // The columns that share a scale, or 0 if a row has only its factor.

  constexpr bool packed() const { return format != WeightFormat::kPlain; }
  constexpr int32_t bits() const { return format >= WeightFormat::kInt8 ? 8 : 4; }
  constexpr bool has_float16_scales() const {
    return format >= WeightFormat::kInt4 && format <= WeightFormat::kFp8;
  }

  // Of one row in one record. A group that spans several records is repeated in each.
  constexpr int32_t groups() const { return group == 16 ? 4 : group == 32 ? 2 : 1; }
  constexpr int32_t scale_bytes() const {
    return group == 0 ? 0 : groups() * (has_float16_scales() ? 2 : 1);
  }

  // In a record. A byte of zero points has the even row's in its low nibble.
  constexpr int32_t scales_offset() const { return kPanelRows * kRecordColumns * bits() / 8; }
  constexpr int32_t zeros_offset() const { return scales_offset() + kPanelRows * scale_bytes(); }
  constexpr int32_t record_bytes() const {
    return zeros_offset() + (format == WeightFormat::kUint4 ? kPanelRows / 2 * groups() : 0);
  }

  // Codes lie in planes of [16 pairs of rows][4 lanes][2 rows][2 parts], so that a lane's 16 bytes
  // serve two rows. In 4 bits one plane has all 64 columns, and in 8 bits each of two has 32.
  constexpr PairPlace place_of(int32_t row, int32_t column) const {
    const int32_t first = (row / 2 * 4 + column / 2 % 4) * 4 + row % 2 * 2;
    if (bits() == 4) return {first + column / 32, column / 8 % 4};
    return {column / 32 * 256 + first + column / 16 % 2, column / 8 % 2};
  }

  // In a panel of rows with k columns, a multiple of 32. Columns past k hold weights of zero.
  constexpr int32_t factors_offset(int32_t k) const {
    return ceil_div(k, kRecordColumns) * record_bytes();
  }
  constexpr int32_t tag_offset(int32_t k) const {
    return factors_offset(k) + kPanelRows * int32_t{sizeof(float)};
  }

  // Planning sees only shapes. So packings whose records are of one size differ in a few spare
  // bytes a row, of which the usual groups of integers have none.
  constexpr int32_t spare_bytes() const {
    const int32_t mark = !has_float16_scales() ? 2 : group == 128 ? 0 : group / kRecordColumns;
    return mark * bits() / 4 + (format == WeightFormat::kFp8 ? 1 : 0);
  }

  // The last size of a packed tensor: a row's share of its panel. A half-empty last record adds a
  // byte, so that the size tells k.
  constexpr int32_t row_bytes(int32_t k) const {
    return ceil_div(tag_offset(k), kPanelRows) + (k % kRecordColumns == 0 ? 1 : 2) + spare_bytes();
  }
};

// What a panel says of itself. Other bytes may have the right shape by chance, and a kernel that
// finds another tag than it expects takes NaN for the panel's factors. Zeros follow it.
struct alignas(8) PanelTag {
  uint32_t kind;
  int32_t k;

  static constexpr PanelTag of(const Packing& packing, int32_t k) {
    constexpr uint32_t kMagic = 0xa5;
    return {kMagic << 24 | kPackedVersion << 16 | static_cast<uint32_t>(packing.format) << 12 |
                static_cast<uint32_t>(packing.group),
            k};
  }

  constexpr bool operator==(const PanelTag&) const = default;
};

// What follows a panel's records, in whole words: the factors and the tag.
inline constexpr int32_t kTrailerBytes = kPanelRows * sizeof(float) + 16;

}  // namespace tilemoe::gemm
