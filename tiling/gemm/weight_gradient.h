// The grouped GEMM that reduces over an expert's routes, as the gradient of its weights does:
//
//   D[e] = the sum over the routes of expert e of A[route] ⊗ B[route]
//
// So k is ragged and known only on the device, and both operands are gathered along it. One block
// sums a whole tile of D, in the schedule's order: there is no split-K, and no atomics.
#pragma once

#include <cstdint>

#include "tiling/gemm/configs.h"
#include "tiling/gemm/schedule.h"
#include "tiling/plan.h"

namespace tilemoe::gemm {

// out[token] is the sum of the rows of its routes that have an expert, in the order of its choices.
// That needs only memory, so Hopper's kernel can do it beside its products.
struct TokenSums {
  Operand in;  // By route, in the workspace.
  Operand out;
  int32_t columns;
};

struct WeightGradientDesc {
  Operand a;  // By route, in 16 bits, with m columns.
  Operand b;  // Likewise, with n.
  Operand d;  // [expert, m, n], in their dtype or in float32
  int32_t m;
  int32_t n;
  bool accumulates = false;  // Whether the sums are added to a float32 D.
  bool transposed = false;   // Whether D is [expert, n, m]. Only Hopper's kernel is given that.
  TokenSums sums{};          // Likewise. It may need the previous launch.
};

// A k-block has as many routes as the other GEMMs' has columns.
inline constexpr int32_t kKBlockRoutes = kKBlockBytes / sizeof(uint16_t);

struct WeightGradientConfig {
  int32_t rows;  // Of a tile of D.
  int32_t columns;
  int32_t threads;
  int32_t max_stages;

  constexpr int32_t stage_bytes() const { return (rows + columns) * kKBlockBytes; }
};

inline constexpr WeightGradientConfig kPortableWeightGradient{128, 128, 256, 2};
inline constexpr WeightGradientConfig kHopperWeightGradient{128, 256, 384, 4};

// The portable kernel looks up the addresses of this many routes at a time.
inline constexpr int32_t kLocatedRoutes = 8 * kKBlockRoutes;

// To add to a D in float32, each of Hopper's consumer warps puts so many rows together in shared
// memory. The pitch keeps them in different banks.
inline constexpr int32_t kStagedRows = 8;
inline constexpr int32_t kStagedRowBytes = 512;
inline constexpr int32_t kStagedPitch = kStagedRowBytes + 16;

inline constexpr int32_t kStagedBytes =
    kHopperWeightGradient.rows / 16 * kStagedRows * kStagedPitch;

// Each of Hopper's blocks writes so many tensor maps.
inline constexpr int32_t kGradientMaps = 3;

// Shared memory starts with the stages. Hopper's have slack to align them, and then kStagedBytes
// for D.
struct WeightGradientTiling {
  Schedule schedule;
  WeightGradientDesc desc;
  Divisor expert_tiles;     // The tiles of one D[e],
  Divisor band_tiles;       // of a whole band of its columns,
  Divisor band_width;       // and side by side in that.
  Divisor last_band_width;  // Of a narrower band after the whole ones.
  int32_t whole_bands;
  int32_t stages;
  int32_t xcds;
  Region<const std::byte*> sources;  // Portable: [A and B, kLocatedRoutes]

  // Only on Hopper.
  Region<uint64_t> barriers;  // [stages and consumer warpgroups, 2]
  Region<std::byte> maps;     // [blocks, kGradientMaps] in the workspace, with slack to align
  bool b_in_order;            // Whether an expert's rows of B have consecutive numbers.
  bool paired;  // Whether two blocks share B. The tiles above are then theirs, and twice as high.
  bool independent;  // Whether the products need nothing of the previous launch.
};

// Adds the launch, for the chip of the plan's key. It takes at most `cores`. If `independent`, it
// may start while the previous launch ends.
void add_weight_gradient(WeightGradientDesc desc, const Schedule& schedule, int32_t cores,
                         bool independent, Plan& plan);

}  // namespace tilemoe::gemm
