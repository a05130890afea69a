// The launches that training adds around the experts' GEMMs: their tiling structs.
// backward.h gives their order.
//
// z is a route's w1[e] · x with its bias, before any weight and the activation. In 16 bits it is
// always the gates and then the ups, however w1 orders them, and no value has crossed the limit of
// a clamp in being rounded.
#pragma once

#include <cstdint>

#include "tiling/experts/launches.h"
#include "tiling/gemm/params.h"

namespace tilemoe::experts {

// The most threads in a block that widens or activates.
inline constexpr int32_t kTrainingThreads = streaming::kThreads;

// For kWiden and kWidenPacked, which turn a matrix of each expert that has routes into 16 bits.
struct WidenTiling {
  gemm::Schedule schedule;
  gemm::Matrix in;  // In 8 bits with scales, in float32, or packed.
  gemm::Packing packing;
  gemm::Operand out;
  int32_t rows;
  int32_t columns;
  int32_t first_up;  // The row from which block scales start anew, or `rows`.
  int32_t panels;    // Of gemm::kPanelRows rows, in one matrix. A block takes one at a time.
};

// The first GEMM's epilogue from z on.
struct ActivationDesc {
  gemm::Activation activation;
  gemm::Gate gate;
  int32_t columns;  // Of h.
  bool weighted;    // As GemmDesc::weighted.

  static ActivationDesc of(const gemm::GemmDesc& desc) {
    return {desc.activation, desc.gate, desc.n, desc.weighted};
  }
};

struct ActivateTiling {
  gemm::Schedule schedule;
  ActivationDesc desc;
  gemm::Operand exact;  // z in float32, in the order of w1's rows.
  gemm::Operand z;
  gemm::Operand h;
};

// A result that is not wanted is absent, and so is what only it needs.
struct ActivateBackwardTiling {
  gemm::Schedule schedule;
  ActivationDesc desc;
  gemm::Operand z;       // In 16 bits, or as ActivateTiling::exact.
  gemm::Operand grad_h;  // Without the route's weight.

  // For what a route's weight gains from w2's bias, or from an identity expert.
  gemm::Operand grad_y;
  gemm::Operand w2_bias;
  gemm::Operand x;
  int32_t hidden;
  int32_t identity_experts;

  gemm::Operand grad_z;
  gemm::Operand h;  // Times the route's weight, unless desc.weighted.
  gemm::Operand grad_weights;
  gemm::Operand cleared;  // Rows of `hidden` columns, which are zeroed for routes with no expert.

  // Only for kFinishRoutes: by route, what each of the GEMM's tiles of columns adds to
  // grad_weights.
  gemm::Operand shares;
};

// A warp has copies of so many rows of a tile, each of its gates, ups and grad_h.
inline constexpr int32_t kCopiedRows = 2;
inline constexpr int32_t kCopiedBytes =
    kCopiedRows * 3 * gemm::config_of(gemm::kHopperWide).tile.b_rows * 2;

// What the GEMM that gives grad_h needs, to do plain SwiGLU's backward as well. Each operand is
// contiguous by route, and as in ActivateBackwardTiling.
struct FusedActivation {
  gemm::Operand z;
  gemm::Operand grad_z;
  gemm::Operand shares;
  bool wants_h;              // In the place of grad_h, which is the GEMM's D.
  Region<std::byte> copies;  // In shared memory: [consumer warps, kCopiedBytes]
};

// That GEMM activates a tile beside so many k-blocks of the next, so k must have them.
inline constexpr int32_t kActivatingKBlocks = 21;

struct GemmActivateBackwardTiling {
  gemm::Tiling gemm;
  FusedActivation activation;

  // What the GEMM's own roles take of it.
  constexpr operator const gemm::Tiling&() const { return gemm; }
};

// out[e] is the sum of the rows of expert e's routes, in float32.
struct SumColumnsTiling {
  gemm::Schedule schedule;
  gemm::Operand in;
  gemm::Operand out;
  int32_t columns;
  int32_t spans;  // Of a vector in each lane. A block takes one at a time.
  bool weighted;  // Whether each row is multiplied by its route's weight.
};

}  // namespace tilemoe::experts
