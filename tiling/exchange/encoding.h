// How a low-latency dispatch quantises a token, if at all, as it sends it.
#pragma once

#include <cstdint>

#include "tiling/dtype.h"
#include "tiling/exchange/exchange.h"

namespace tilemoe {

// The 16-byte words that a lane holds of a piece. In a small batch, short pieces use more waves.
inline constexpr int32_t kSendDepth = 4;

enum class Scheme : int32_t { kNone, kFp8, kFp8Pow2, kFp8Ue8m0, kInt8 };

// The Scheme for the `quantize` attribute of ll_dispatch or ll_dispatch_by_expert.
template <class Quantize>
constexpr Scheme scheme_of(Quantize quantize) {
  switch (quantize) {
    case Quantize::kFp8:
      return Scheme::kFp8;
    case Quantize::kFp8Pow2:
      return Scheme::kFp8Pow2;
    case Quantize::kFp8Ue8m0:
      return Scheme::kFp8Ue8m0;
    case Quantize::kInt8:
      return Scheme::kInt8;
    default:
      return Scheme::kNone;
  }
}

struct Encoding {
  Scheme scheme;
  DType from;
  DType to;
  int32_t itemsize;   // Bytes in an element of x.
  int32_t row_bytes;  // Bytes in a row as it is sent.
  int32_t scales;     // 32-bit words of scales in a row.
  Pieces pieces;      // The pieces of a row as it is sent.

  // Also fills in the fields of `signature` that both low-latency dispatches have.
  template <class Call>
  static Encoding of(const Call& call, const Platform& platform, CallSignature& signature) {
    const auto scheme = scheme_of(call.quantize);
    const int64_t row_bytes = call.H * tilemoe::itemsize(call.Sent);
    const bool scaled = call.has_scales || scheme != Scheme::kNone;
    signature[kFieldDType] = static_cast<int32_t>(call.Sent);
    signature[kFieldWidth] = static_cast<int32_t>(call.H);
    signature[kFieldExperts] = static_cast<int32_t>(call.num_experts);
    signature[kFieldTopK] = static_cast<int32_t>(call.K);
    signature[kFieldScales] = static_cast<int32_t>(call.W);
    signature[kFieldScaleType] = scaled ? static_cast<int32_t>(call.SentScale) : -1;

    // Quantising halves the bytes of 16-bit x, so it halves a piece. int8 has one scale for the
    // token, which needs the whole row in one wave.
    const int32_t depth = scheme == Scheme::kNone   ? kSendDepth
                          : scheme == Scheme::kInt8 ? INT32_MAX
                                                    : kSendDepth / 2;
    return {
        .scheme = scheme,
        .from = call.Row,
        .to = call.Sent,
        .itemsize = tilemoe::itemsize(call.Row),
        .row_bytes = static_cast<int32_t>(row_bytes),
        .scales = static_cast<int32_t>(call.W),
        .pieces = Pieces::cut(row_bytes, platform, depth),
    };
  }
};

}  // namespace tilemoe
