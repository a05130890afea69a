// What pack_weights and unpack_weights share: where a pair of rows lies in its panel, and how codes
// move between a checkpoint's order and the packed one. tiling/gemm/packed.h defines the latter.
#pragma once

#include <array>
#include <utility>

#include "op_kernel/platform/loops.h"
#include "op_kernel/platform/math.h"
#include "tiling/experts/pack_weights.h"

namespace tilemoe::pack {

using gemm::kRecordColumns;
using Format = gemm::WeightFormat;

template <class T>
using Halves = std::array<uint16_t, sizeof(T) / 2>;

// Tensors of bytes may start anywhere. The loop for that stays rolled, or the compiler would merge
// both branches into one that suits any address.
template <class T>
__device__ T load(const uint8_t* from) {
  if (reinterpret_cast<uintptr_t>(from) % alignof(T) == 0) return *reinterpret_cast<const T*>(from);
  Halves<T> halves{};
  for (const int byte : one_by_one(2)) {
    TILEMOE_UNROLL
    for (size_t i = 0; i < halves.size(); ++i) halves[i] |= from[2 * i + byte] << 8 * byte;
  }
  return bit_cast<T>(halves);
}

template <class T>
__device__ void store(uint8_t* to, T value) {
  if (reinterpret_cast<uintptr_t>(to) % alignof(T) == 0) {
    *reinterpret_cast<T*>(to) = value;
    return;
  }
  const auto halves = bit_cast<Halves<T>>(value);
  for (const int byte : one_by_one(2)) {
    TILEMOE_UNROLL
    for (size_t i = 0; i < halves.size(); ++i) to[2 * i + byte] = halves[i] >> 8 * byte;
  }
}

__device__ inline int team_lane() { return block::thread() % kTeam; }

// A wave collective. Every wave is whole, as a panel's teams make 64 lanes.
__device__ inline uint32_t team_max(uint32_t value) {
  TILEMOE_UNROLL
  for (int distance = 1; distance < kTeam; distance *= 2)
    value = greatest(value, wave::shuffle(value, wave::lane() ^ distance));
  return value;
}

// The rows `first` and `first + 1` of a packed tensor. Members take a `row` of 0 or 1.
template <class Byte>
struct RowPair {
  const Tiling& tiling;
  Byte* packed;
  int64_t first;

  // This lane's.
  __device__ Stride<int> records() const {
    return {team_lane(), (tiling.k + kRecordColumns - 1) / kRecordColumns, kTeam};
  }

  // Of a row's groups, the one that has the record's `slot`-th scale. It may lie past the last.
  __device__ int group(int record, int slot) const {
    return tiling.group_columns.quotient(record * kRecordColumns) + slot;
  }

  // In a checkpoint's scales and zero points.
  __device__ int64_t index(int row, int group) const {
    return (first + row) * tiling.groups + group;
  }

  __device__ int in_panel() const { return static_cast<int>(first % gemm::kPanelRows); }
  __device__ Byte* panel() const {
    return packed + (first - in_panel()) * tiling.packing.row_bytes(tiling.k);
  }
  __device__ Byte* start(int record) const {
    return panel() + record * tiling.packing.record_bytes();
  }

  // The four words that hold a plane of both rows.
  __device__ Byte* codes(int record, int plane) const {
    return start(record) + 4 * tiling.packing.place_of(in_panel(), 32 * plane).part;
  }
  __device__ Byte* scales(int record, int row) const {
    return start(record) + tiling.packing.scales_offset() +
           (in_panel() + row) * tiling.packing.scale_bytes();
  }
  __device__ Byte* zero_points(int record) const {
    return start(record) + tiling.packing.zeros_offset() + in_panel() / 2 * tiling.packing.groups();
  }
  __device__ Byte* factor(int row) const {
    return panel() + tiling.packing.factors_offset(tiling.k) + (in_panel() + row) * sizeof(float);
  }
  __device__ Byte* tag() const { return panel() + tiling.packing.tag_offset(tiling.k); }
};

// The bits of a part that move up by kDistance, from nibbles to gemm::kE2M1Bits.
template <int kDistance>
inline constexpr uint32_t kE2M1Moved = [] {
  uint32_t mask = 0;
  for (int bit = 0; bit < 16; ++bit) {
    if (gemm::kE2M1Bits[bit / 4][3 - bit % 4] - bit == kDistance) mask |= 0x10001U << bit;
  }
  return mask;
}();

enum class Way { kPack, kUnpack };

// The next two are folds and not loops, which the twin's compiler would leave rolled.
template <Way kWay>
__device__ uint32_t move_e2m1_bits(uint32_t part) {
  const auto move = [part](uint32_t mask, int up, int down) {
    return kWay == Way::kPack ? (part & mask) << up >> down : part >> up << down & mask;
  };
  return [&]<int... kBy>(std::integer_sequence<int, kBy...>) {
    return (... | (move(kE2M1Moved<kBy>, kBy, 0) | move(kE2M1Moved<-kBy>, 0, kBy)));
  }(std::make_integer_sequence<int, 16>{});
}

// Deals a word of consecutive codes to the four lanes of a fragment, a part each; or collects it.
template <Way kWay, int kBits>
__device__ Word deal(const Word& from) {
  Word to{};
  const auto move = [&]<int kColumn>() {
    constexpr int kGiven = kColumn * kBits;
    constexpr int kDealt = kColumn / 2 % 4 * 32 + kColumn % 2 * 16 + kColumn / 8 * kBits;
    constexpr int kFrom = kWay == Way::kPack ? kGiven : kDealt;
    constexpr int kTo = kWay == Way::kPack ? kDealt : kGiven;
    to.parts[kTo / 32] |= (from.parts[kFrom / 32] >> kFrom % 32 & ((1U << kBits) - 1)) << kTo % 32;
  };
  [&]<int... kColumn>(std::integer_sequence<int, kColumn...>) {
    (move.template operator()<kColumn>(), ...);
  }(std::make_integer_sequence<int, 128 / kBits>{});
  return to;
}

// Between a checkpoint's codes and the stored ones, in a part that has been dealt.
template <Way kWay, int kBits>
__device__ uint32_t recode(uint32_t part, Format format) {
  if constexpr (kBits == 8) {
    return format == Format::kInt8 ? part ^ 0x80808080 : part;
  } else {
    return format <= Format::kNvfp4 ? move_e2m1_bits<kWay>(part) : part;
  }
}

// Negates the E2M1 codes of each half of a word whose E4M3 scale, of the two at `scales`, is
// signed.
__device__ inline Word flip_signs(Word codes, const uint8_t* scales) {
  TILEMOE_UNROLL
  for (int part = 0; part < 4; ++part) codes.parts[part] ^= (scales[part / 2] >> 7) * 0x88888888U;
  return codes;
}

}  // namespace tilemoe::pack
