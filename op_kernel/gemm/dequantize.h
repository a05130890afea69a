// Widens packed weights to 16 bits in registers. tiling/gemm/packed.h has their order.
//
// No conversion instruction is used. A code's bits are moved to the lowest exponents of a 16-bit
// float, or into its subnormals, where they are the code's value times a tiny power of two. The
// scales are huge in turn, so one packed multiplication gives a weight of ordinary size, rounded
// once. The powers of two that are left over go into the row's factor, in the epilogue.
#pragma once

#include "op_kernel/platform/math.h"
#include "tiling/gemm/packed.h"

namespace tilemoe::gemm {

// Where a lane's bytes start in a record.
struct RecordOffsets {
  uint32_t codes;
  uint32_t scales;
  uint32_t zeros;
};

// Of a float16 scale. A code times the high part is exact in a bfloat16, and the low part is the
// rest. See GemmDesc::parts_scales.
enum class ScalePart : int32_t { kWhole, kHigh, kLow };

// A lane's part of two neighbouring rows in one record: of each row, the pairs of columns
// 8j + 2q and 8j + 2q + 1, where q is the lane's number among four and j is below kPairs.
//
// kGroups is how many float16 scales a row has in a record, if that is known; 1 also stands for
// none.
template <class T, WeightFormat kFormat, int kGroups = 0>
class Dequantizer {
  static constexpr int kPlanes = Packing{kFormat}.bits() / 4;

 public:
  static constexpr int kPairs = kRecordColumns / 8;
  static constexpr bool kRoundsScales =
      Packing{kFormat}.has_float16_scales() && std::is_same_v<T, BFloat16>;

  // As it lies in the record.
  struct Stored {
    Word codes[kPlanes];
    uint32_t scales[2];
    uint32_t zeros[2];
  };

  __device__ explicit Dequantizer(int32_t group)
      : packing_{kFormat, kFixedGroup ? kFixedGroup : group} {}

  __device__ int record_bytes() const { return packing_.record_bytes(); }

  using Offsets = RecordOffsets;

  // For rows 2 × `pair` and the next, in a record that is `start` bytes from the one given to
  // load().
  __device__ Offsets offsets(uint32_t pair, uint32_t q, uint32_t start = 0) const {
    const uint32_t scale_bytes = kHalfScales ? 2 << last_group() : packing_.scale_bytes();
    return {start + (4 * pair + q) * uint32_t{sizeof(Word)},
            start + packing_.scales_offset() + 2 * pair * scale_bytes,
            start + packing_.zeros_offset() + (pair << last_group())};
  }

  // The record may be in shared or in global memory. Nothing here waits for the loads.
  __device__ Stored load(const std::byte* record, const Offsets& offsets) const {
    Stored stored{};
    TILEMOE_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane)
      stored.codes[plane] =
          reinterpret_cast<const Word*>(record + offsets.codes)[plane * 2 * kPanelRows];
    const auto* scales = reinterpret_cast<const uint32_t*>(record + offsets.scales);
    if constexpr (kFormat == WeightFormat::kNvfp4 || (kHalfScales && kGroups == 2)) {
      const uint64_t both = *reinterpret_cast<const uint64_t*>(scales);
      stored.scales[0] = static_cast<uint32_t>(both);
      stored.scales[1] = static_cast<uint32_t>(both >> 32);
    } else {
      // Without scales these are bytes of what follows the codes, and widen() drops them.
      stored.scales[0] = scales[0];
      if constexpr (kHalfScales && kGroups == 0) stored.scales[1] = scales[last_group()];
    }
    if constexpr (kFormat == WeightFormat::kUint4) {
      const auto* zeros = reinterpret_cast<const uint8_t*>(record + offsets.zeros);
      stored.zeros[0] = zeros[0];
      stored.zeros[1] = zeros[last_group()];
    }
    return stored;
  }

  // Leaves only the high or the low part of the scales.
  __device__ static void keep_part(ScalePart part, Stored& stored) {
    constexpr uint32_t kHighBits = twice(kFormat == WeightFormat::kInt8 ? 0xfc00 : 0xff80);
    constexpr uint32_t kMinusOne = twice(0xbc00);
    const uint32_t kept = part == ScalePart::kHigh ? kHighBits : ~0U;
    const uint32_t taken = part == ScalePart::kHigh ? 0 : kHighBits;
    TILEMOE_UNROLL
    for (uint32_t& two : stored.scales) two = fma_pairs<Half>(two & taken, kMinusOne, two & kept);
  }

  // Calls `use(row, j, pair)` for each pair of weights, where `row` is 0 or 1.
  template <class Use>
  __device__ void widen(const Stored& stored, Use use) const {
    TILEMOE_UNROLL
    for (int row = 0; row < 2; ++row) {
      TILEMOE_UNROLL
      for (int j = 0; j < kPairs; ++j) use(row, j, weights(stored, row, j));
    }
  }

  // What the widened weights lack of their value, besides their row's factor.
  __device__ static float unit() { return bit_cast<float>((127 + kCodeShift - kScaleShift) << 23); }

 private:
  static constexpr bool kE2M1 = kFormat == WeightFormat::kMxfp4 || kFormat == WeightFormat::kNvfp4;
  static constexpr bool kE4M3 = kFormat == WeightFormat::kFp8 || kFormat == WeightFormat::kMxfp8;
  static constexpr bool kE8M0 = kFormat == WeightFormat::kMxfp4 || kFormat == WeightFormat::kMxfp8;
  static constexpr int kFixedGroup = kE8M0 ? 32 : kFormat == WeightFormat::kNvfp4 ? 16 : 0;
  static constexpr bool kHalfScales = kFixedGroup == 0;

  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr int kMantissa = kHalf ? 10 : 7;
  static constexpr int kBias = kHalf ? 15 : 127;

  // Floats are evenly spaced through their subnormals and their lowest exponent, so an integer may
  // lie anywhere there. In a Half it lies high, or small groups' weights would be subnormal too.
  static constexpr int kLowestBit = kHalf ? kMantissa + 1 - 4 * kPlanes : 0;

  // A code becomes its value times 2^-kCodeShift, and a scale its own times 2^kScaleShift.
  static constexpr int kCodeShift = kE2M1   ? kBias - 1
                                    : kE4M3 ? kBias - 7
                                            : kBias - 1 + kMantissa - kLowestBit;
  static constexpr int kScaleShift = kE8M0 ? kBias : kHalfScales ? kBias - 1 : kBias - 8;

  static constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }
  static constexpr uint32_t power_of_two(int exponent) {
    return twice((kBias + exponent) << kMantissa);
  }
  static constexpr uint32_t kSigns = twice(0x8000);

  template <bool kExact = true>
  __device__ static uint32_t times(uint32_t a, uint32_t b) {
    return fma_pairs<T, kExact>(a, b, kSigns);
  }

  // Moves bits from `from` on to `to` on, and keeps `count` of them, in both halves.
  __device__ static uint32_t moved(uint32_t part, int from, int to, int count) {
    return (to >= from ? part << (to - from) : part >> (from - to)) &
           twice(((1 << count) - 1) << to);
  }

  // The compiler merges the fields that move by the same distance, and what pairs have in common.
  __device__ static uint32_t e2m1(uint32_t part, int j) {
    constexpr int kSign[] = {kE2M1Bits[0][0], kE2M1Bits[1][0], kE2M1Bits[2][0], kE2M1Bits[3][0]};
    constexpr int kTop[] = {kE2M1Bits[0][1], kE2M1Bits[1][1], kE2M1Bits[2][1], kE2M1Bits[3][1]};
    constexpr int kLow[] = {kE2M1Bits[0][3], kE2M1Bits[1][3], kE2M1Bits[2][3], kE2M1Bits[3][3]};
    return moved(part, kSign[j], 15, 1) | moved(part, kTop[j], kMantissa + 1, 1) |
           moved(part, kLow[j], kMantissa - 1, 2);
  }

  // Scales are worked on two at a time: a group's for both rows, or else a row's for two groups.
  static constexpr bool kScalesByGroup = kE8M0 || (kHalfScales && kGroups == 1);

  // The two that a pair's scale is one of.
  __device__ uint32_t scales_of(const Stored& stored, int row, int j) const {
    if constexpr (kE8M0) {
      const uint32_t rows = moved(stored.scales[0], 8 * (j / 4), kHalf ? 0 : kMantissa, 8);
      if constexpr (!kHalf) return rows;
      // A scale whose top three bits are not all set is too small for a Half.
      return (rows & moved(rows + twice(32), 8, 0, 1) * 31) << kMantissa;
    } else if constexpr (kHalfScales) {
      constexpr uint32_t kOnes = twice((15 + kTopFloat16Exponent) << 10);
      uint32_t two = stored.scales[kScalesByGroup ? 0 : row];
      if constexpr (kGroups == 0) two = permute_bytes(two, kOnes, selectors_[row]);
      if (kGroups == 1 && packing_.group == 0) two = kOnes;
      if constexpr (kHalf) return two;
      // Rounded to a bfloat16's mantissa, under its highest exponents.
      return ((two + twice(4)) >> 3 & ~kSigns) | (two & kSigns) | twice(0x7000);
    } else {
      // The E4M3 byte becomes its value times 2^(7 - kBias).
      const uint32_t tiny = moved(stored.scales[row], 8 * (j / 2 % 2), kMantissa - 3, 7);
      const uint32_t two = times(tiny, power_of_two(kBias));
      return kHalf ? two : times(two, power_of_two(kScaleShift - 7));
    }
  }

  __device__ uint32_t weights(const Stored& stored, int row, int j) const {
    const uint32_t scales = scales_of(stored, row, j);
    const int own = kScalesByGroup ? row : j / 4;
    const uint32_t scale = both_halves(scales, own);
    const auto scale_times = [&](uint32_t factor) {
      return both_halves(times(scales, factor), own);
    };
    const uint32_t part = kPlanes == 1 ? stored.codes[0].parts[2 * row + j / 4]
                                       : stored.codes[j / 4 % kPlanes].parts[2 * row + j / 2 % 2];
    if constexpr (kE2M1) {
      return times(e2m1(part, j % 4), scale);
    } else if constexpr (kE4M3) {
      const int byte = 8 * (j % 2);
      return times<kE8M0>(moved(part, byte + 7, 15, 1) | moved(part, byte, kMantissa - 3, 7),
                          scale);
    } else if constexpr (kFormat == WeightFormat::kInt8) {
      return fma_pairs<T>(moved(part, 8 * (j % 2), kLowestBit, 8), scale,
                          scale_times(kSigns | twice(128 << kLowestBit)));
    } else {
      // In a bfloat16 a byte's upper nibble needs no shift: it is its code times 16.
      const int nibble = kHalf ? 0 : 4 * (j % 2);
      const uint32_t codes = moved(part, 4 * (j % 4), kLowestBit + nibble, 4);
      if constexpr (kFormat == WeightFormat::kInt4) {
        return fma_pairs<T>(codes, nibble == 0 ? scale : scale_times(power_of_two(-4)),
                            scale_times(kSigns | twice(8 << kLowestBit)));
      } else {
        const uint32_t zeros = stored.zeros[0] | stored.zeros[1] << 16;
        const uint32_t zero = both_halves(moved(zeros, 4 * row, kLowestBit, 4) | kSigns, j / 4);
        return times<false>(fma_pairs<T, true>(codes, power_of_two(-nibble), zero), scale);
      }
    }
  }

  // Chooses a row's two float16 scales: as they were loaded, the row's one twice, or twice 1.
  __device__ uint32_t selector(uint32_t own) const {
    return packing_.group == 0 ? 0x5454 : last_group() == 0 ? own : 0x3210;
  }

  __device__ int last_group() const {
    return kGroups == 2 || (kGroups == 0 && packing_.group == 32) ? 1 : 0;
  }  // Of float16 scales.

  const Packing packing_;
  const uint32_t selectors_[2] = {selector(0x1010), selector(0x3232)};
};

// A row's factor, from where its panel's records end.
__device__ inline float factor_of(const std::byte* trailer, int row, PanelTag expected) {
  const auto* factors = reinterpret_cast<const float*>(trailer);
  const float factor = factors[row];
  return *reinterpret_cast<const uint64_t*>(factors + kPanelRows) == bit_cast<uint64_t>(expected)
             ? factor
             : NAN;
}

// Calls `use` with the Dequantizer of a packing. With kByGroups, 4-bit integers have two each,
// which saves a quarter of their instructions.
template <class T, bool kByGroups = false, class Use>
__device__ void with_dequantizer(const Packing& packing, Use use) {
  using enum WeightFormat;
  switch (packing.format) {
    case kMxfp4:
      return use(Dequantizer<T, kMxfp4>(packing.group));
    case kNvfp4:
      return use(Dequantizer<T, kNvfp4>(packing.group));
    case kInt4:
      if (kByGroups && packing.group == 32)
        return use(Dequantizer<T, kInt4, kByGroups ? 2 : 0>(packing.group));
      return use(Dequantizer<T, kInt4, kByGroups ? 1 : 0>(packing.group));
    case kUint4:
      if (kByGroups && packing.group == 32)
        return use(Dequantizer<T, kUint4, kByGroups ? 2 : 0>(packing.group));
      return use(Dequantizer<T, kUint4, kByGroups ? 1 : 0>(packing.group));
    case kInt8:
      return use(Dequantizer<T, kInt8>(packing.group));
    case kFp8:
      return use(Dequantizer<T, kFp8>(packing.group));
    default:
      return use(Dequantizer<T, kMxfp8>(packing.group));
  }
}

}  // namespace tilemoe::gemm
