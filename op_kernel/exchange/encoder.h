// Sending a token in the low-latency mode: a wave reads a piece once, quantises it if asked, and
// stores it to every destination.
#pragma once

#include "op_kernel/rows.h"
#include "op_kernel/vectors.h"
#include "tiling/exchange/encoding.h"

namespace tilemoe {

// Where one copy of a token goes.
struct Parcel {
  std::byte* row;
  std::byte* scales;
};

// Row `index` of dense arrays of rows and of scales.
__device__ inline Parcel parcel_at(const Encoding& encoding, std::byte* rows, std::byte* scales,
                                   int64_t index) {
  return {rows + index * encoding.row_bytes, scales + index * encoding.scales * sizeof(uint32_t)};
}

template <bool kQuantises>
class Encoder {
 public:
  __device__ Encoder(const Encoding& encoding, Strided<const void> x, Strided<const void> scales)
      : encoding_(encoding), x_(rows_of(x, encoding.itemsize)), scales_(scales.as<uint32_t>()) {}

  __device__ void prefetch(int token, int piece) const {
    const Pieces& pieces = encoding_.pieces;
    const int widen = kQuantises ? encoding_.itemsize : 1;
    if ((x_.alignment() | pieces.row_bytes * widen) % sizeof(Word) != 0) return;
    wave::prefetch(x_[token] + pieces.offset(piece) * widen, pieces.bytes(piece) * widen);
  }

  // `targets(visit)` calls `visit(Parcel)` for each destination.
  template <class Targets>
  __device__ void send(int token, int piece, Targets targets) const {
    if constexpr (kQuantises) {
      if (!has_pairs()) return quantise(token, piece, targets);
      with_float_type(encoding_.from, [&](auto in) {
        if (encoding_.to == DType::kFloat8E4M3Fn)
          return quantise_pairs<decltype(in), Float8Fn>(token, piece, targets);
        quantise_pairs<decltype(in), Float8Fnuz>(token, piece, targets);
      });
    } else {
      copy(token, piece, targets);
    }
  }

 private:
  static constexpr int kStripe = wave::kSize * kVector;  // Columns in one vector for each lane.
  static constexpr float kLeastPeak = 1e-4F;

  template <class Targets>
  __device__ void copy(int token, int piece, Targets targets) const {
    const Pieces& pieces = encoding_.pieces;
    const int offset = pieces.offset(piece);
    with_widest_unit(x_.alignment() | pieces.row_bytes, [&](auto unit) {
      copy_piece<decltype(unit), kSendDepth>(
          x_[token] + offset, pieces.bytes(piece),
          [&](auto store) { targets([&](Parcel to) { store(to.row + offset); }); });
    });
    if (piece != 0 || encoding_.scales == 0) return;
    targets([&](Parcel to) {
      for (const int i : wave::by_lane(encoding_.scales))
        reinterpret_cast<uint32_t*>(to.scales)[i] = scales_(token, i);
    });
  }

  struct Held {
    Float32x8 vectors[kSendDepth];
  };

  __device__ static int column_of(int first, int i) {
    return first + i * kStripe + wave::lane() * kVector;
  }

  template <class T>
  __device__ Held load_as(int token, int first, int end) const {
    const T* row = reinterpret_cast<const T*>(x_[token]);
    Stored<T> stored[kSendDepth];
    if (Stored<T>::has_words(row, end)) {
      TILEMOE_UNROLL
      for (int i = 0; i < kSendDepth; ++i)
        stored[i] = Stored<T>::by_words(row, column_of(first, i), end);
    } else {
      TILEMOE_UNROLL
      for (int i = 0; i < kSendDepth; ++i)
        stored[i] = Stored<T>::by_elements(row, column_of(first, i), end);
    }
    Held held;
    TILEMOE_UNROLL
    for (int i = 0; i < kSendDepth; ++i) held.vectors[i] = stored[i].floats();
    return held;
  }

  __device__ Held load(int token, int first, int end) const {
    if (encoding_.from == DType::kBFloat16) return load_as<BFloat16>(token, first, end);
    if (encoding_.from == DType::kFloat16) return load_as<Half>(token, first, end);
    return load_as<float>(token, first, end);
  }

  __device__ float token_scale(int token) const {
    float peak = 0.0F;
    for (const int first : Stride<int>{0, encoding_.row_bytes, kSendDepth * kStripe}) {
      const Held held = load(token, first, encoding_.row_bytes);
      TILEMOE_UNROLL
      for (const Float32x8& vector : held.vectors) peak = fmaxf(peak, vector.peak());
    }
    return scale_for(wave_peak(peak), DType::kInt8);
  }

  __device__ float group_scale(const Float32x8& vector) const {
    const float peak = team_peak<kGroupColumns / kVector>(vector.peak());
    return rounded(scale_for(fmaxf(peak, kLeastPeak), encoding_.to));
  }

  // Rounds a scale up to a power of two, in the schemes that ask for that.
  __device__ float rounded(float scale) const {
    if (encoding_.scheme == Scheme::kFp8) return scale;
    return bit_cast<float>((bit_cast<uint32_t>(scale) + 0x7fffff) & 0x7f800000);
  }

  template <class Targets>
  __device__ void quantise(int token, int piece, Targets targets) const {
    const bool per_token = encoding_.scheme == Scheme::kInt8;
    const int begin = encoding_.pieces.offset(piece);
    const int end = begin + encoding_.pieces.bytes(piece);
    const float row_scale = per_token ? token_scale(token) : 0.0F;
    // At least one iteration: a token with no columns still needs its scale.
    for (const int first : Stride<int>{begin, greatest(end, 1), kSendDepth * kStripe}) {
      const Held held = load(token, first, end);
      float scales[kSendDepth];
      uint64_t bytes[kSendDepth];
      TILEMOE_UNROLL
      for (int i = 0; i < kSendDepth; ++i) {
        scales[i] = per_token ? row_scale : group_scale(held.vectors[i]);
        bytes[i] = held.vectors[i].quantised(encoding_.to, scales[i]);
      }
      targets([&](Parcel to) {
        if (per_token && column_of(first, 0) == 0) *reinterpret_cast<float*>(to.scales) = row_scale;
        TILEMOE_UNROLL
        for (int i = 0; i < kSendDepth; ++i) {
          const int column = column_of(first, i);
          if (column >= end) continue;
          write_vector(reinterpret_cast<uint8_t*>(to.row), column, end, bytes[i]);
          if (!per_token && column % kGroupColumns == 0) write_scale(to.scales, column, scales[i]);
        }
      });
    }
  }

  // Whether the fp8 fast path applies, in which a lane stores 16 bytes at once.
  __device__ bool has_pairs() const {
    return encoding_.scheme != Scheme::kInt8 &&
           (x_.alignment() | encoding_.row_bytes) % sizeof(Word) == 0;
  }

  template <class In, class Out, class Targets>
  __device__ void quantise_pairs(int token, int piece, Targets targets) const {
    using Pair = VectorPair<In>;
    constexpr int kPairs = kSendDepth / 2;  // A lane's pairs cover a whole piece.
    const int begin = encoding_.pieces.offset(piece);
    const int end = begin + encoding_.pieces.bytes(piece);
    const auto column = [&](int i) {
      return begin + (i * wave::kSize + wave::lane()) * Pair::kColumns;
    };
    Pair pairs[kPairs];
    float scales[kPairs];
    Word words[kPairs];
    TILEMOE_UNROLL
    for (int i = 0; i < kPairs; ++i) pairs[i] = Pair::load(x_[token], column(i), end);
    TILEMOE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      scales[i] = rounded(scale_for<Out>(fmaxf(pairs[i].group_peak(), kLeastPeak)));
      words[i] = pairs[i].template quantised<Out>(scales[i]);
    }
    targets([&](Parcel to) {
      TILEMOE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        if (column(i) >= end) continue;
        *reinterpret_cast<Word*>(to.row + column(i)) = words[i];
        if (column(i) % kGroupColumns == 0) write_scale(to.scales, column(i), scales[i]);
      }
    });
  }

  __device__ void write_scale(std::byte* scales, int column, float scale) const {
    const int group = column / kGroupColumns;
    if (encoding_.scheme != Scheme::kFp8Ue8m0) {
      reinterpret_cast<float*>(scales)[group] = scale;
      return;
    }
    scales[group] = static_cast<std::byte>(bit_cast<uint32_t>(scale) >> 23);
    if (column + kGroupColumns < encoding_.row_bytes) return;
    for (const int spare : Stride<int>{group + 1, encoding_.scales * 4, 1}) scales[spare] = {};
  }

  const Encoding& encoding_;
  const Rows<const std::byte> x_;
  const Strided<const uint32_t> scales_;
};

}  // namespace tilemoe
