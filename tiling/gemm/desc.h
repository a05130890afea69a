// What one grouped GEMM computes, whichever kernel runs it: for the routes of each expert e,
//
//   D[route] = epilogue(A[route] · B[e]ᵀ)
//
// A is m × k and B[e] is n × k, or 2n × k with a gate. Both are k-major, unless B is transposed.
// m is known only on the device; tiling/gemm/schedule.h says how it is cut.
#pragma once

#include <cstdint>

#include "tiling/gemm/format.h"
#include "tiling/gemm/packed.h"

namespace tilemoe::gemm {

enum class Function : int32_t {
  kNone,
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu2,
  kClampedSwiglu,
  kSwigluLimit,
  kSwigluLimitAfter,
  kSwigluSoftcap,
};

struct Activation {
  Function function = Function::kNone;
  float alpha = 0;
  float limit = 0;
  float gate_cap = 0;
  float up_cap = 0;
};

// Which two rows of B are the gate and the up of a column of D.
enum class Gate : int32_t { kNone, kHalves, kInterleaved };

struct GemmDesc {
  Format a;  // As the MMAs take it.
  Matrix b;
  int32_t n;
  int32_t k;
  bool shuffled = false;    // Whether B went through AITER's shuffle_weight.
  bool transposed = false;  // Whether B is n-major. Only in 16 bits.

  // If B is packed, b.values are its bytes, and b.format is what it is widened to: A's.
  Packing packing;

  // The epilogue, in order.
  Operand bias;           // [expert, B row]
  bool weighted = false;  // Whether the route's weight multiplies what the activation takes.
  Gate gate = Gate::kNone;
  Activation activation;
  Operand smooth;  // [expert, column] factors of D

  // Whether each route's row of D goes to the address that the workspace has for it, which may be
  // on a peer. D itself then only shows how the rows are aligned.
  bool scatters = false;
  Region<std::byte*> addresses{};

  // Split-K: k is cut into 2^split_bits splits of whole k-blocks, for more blocks to share. A row
  // of D then holds the splits' results side by side. Only the portable kernels can, for scaled
  // operands, a float32 D, and no bias or activation.
  int32_t split_bits = 0;

  // Whether the epilogue has a factor or a bias for each B row.
  constexpr bool has_terms_by_b_row() const {
    return (b.format.scaled() && !b.format.scaled_along_row()) || bias.present() ||
           smooth.present();
  }

  // Whether the epilogue is SiLU with a gate, or nothing without one, and B is in order.
  constexpr bool is_plain_swiglu() const {
    return !has_terms_by_b_row() && !weighted && !shuffled &&
           activation.function == (gate == Gate::kNone ? Function::kNone : Function::kSilu);
  }

  // Whether the epilogue activates as most models do, as GPT-OSS does, or not at all.
  constexpr bool has_usual_activation() const {
    const Function function = activation.function;
    if (weighted) return false;
    if (gate == Gate::kNone) return function == Function::kNone || function == Function::kRelu2;
    return function == (gate == Gate::kHalves ? Function::kSilu : Function::kClampedSwiglu);
  }

  // Whether 32 neighbouring gates or ups may have more than one block scale in a group's columns.
  constexpr bool has_small_blocks() const {
    const ScaleBlock& block = b.format.scale_block;
    return b.format.scaled_along_row() &&
           (block.columns < kGroupColumns || (gate == Gate::kInterleaved && block.rows < 64));
  }

  // Whether k is gone through twice, for the high and the low bits of B's scales. Otherwise each
  // weight is rounded to a bfloat16, and in a tiny matrix too few of those errors cancel.
  constexpr bool parts_scales() const {
    const bool rounds = packing.has_float16_scales() && packing.group > 0;
    const bool tiny = n <= 64 || k <= 64 || (n <= 128 && k <= 128);
    return rounds && tiny && b.format.dtype == DType::kBFloat16;
  }

  constexpr int32_t splits() const { return 1 << split_bits; }
  constexpr int32_t b_rows_per_column() const { return gate == Gate::kNone ? 1 : 2; }
  constexpr int32_t b_rows() const { return n * b_rows_per_column(); }
  constexpr int32_t b_row_bytes() const { return b.format.bytes_of(k); }

  // The GEMM that stops after the bias, and so has a column of D for each row of B.
  constexpr GemmDesc without_activation() const {
    GemmDesc linear = *this;
    linear.n = b_rows();
    linear.weighted = false;
    linear.gate = Gate::kNone;
    linear.activation = {};
    return linear;
  }
};

}  // namespace tilemoe::gemm
