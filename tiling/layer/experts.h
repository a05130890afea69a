// A stack of experts, as the three expert ops take it.
#pragma once

#include <string_view>

#include "tiling/compose.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {

// Rows for the experts: in 16 bits, or in 8 with scales.
struct Tokens {
  Value x;
  Value scales;
};

class Experts {
 public:
  static Experts routed(const Composer& c, const Call& call);
  static Experts shared(const Composer& c, const Call& call);

  // Tokens for 8-bit weights are quantised once, at home, and travel in half the bytes.
  Tokens encode(Composer& c, const Value& x) const;

  // Calls an expert op. The caller says how the rows are routed.
  void run(Composer& c, std::string_view op, const Tokens& tokens, const NamedValues& routing,
           const NamedAttrs& options, const Value& y) const;

 private:
  NamedValues tensors_;
  NamedAttrs attrs_;
  DType dtype_ = DType::kBFloat16;
  bool scaled_ = false;
};

// The multiprocessors that a GEMM may take, or 0 for all.
int64_t cores_of(const Plan& plan, const Call& call);

}  // namespace tilemoe::ops::moe_layer
