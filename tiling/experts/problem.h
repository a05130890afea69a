// An expert op, in the terms that all of them share. A call is some of these launches, in order:
//
//   choose     each token's experts, from logits. For a few tokens the next launch does it.
//   schedule   cut each expert's routes into row tiles: by sorting ids, or from counts. For a few
//              routes the GEMMs do that.
//   quantize   x, if the first GEMM takes it in another format; beside the sort if it is small
//   GEMM       gather a tile's rows of x, multiply by w1, activate, and write h
//   activate   in that GEMM's place, if z is saved and the GEMM cannot do both
//   quantize   h, if that GEMM's tiles are narrower than the columns that share a scale.
//              For a few routes, Hopper's GEMMs do both as they load their rows.
//   GEMM       h by w2, and write a row of y for each route
//   sum        each token's rows of y, weighted, in the order of its choices; or split-K's splits.
//              It may run beside that GEMM; see tiling/gemm/slabs.h.
#pragma once

#include <cstdint>

#include "tiling/experts/launches.h"
#include "tiling/gemm/heuristics.h"
#include "tiling/plan.h"

namespace tilemoe::experts {

struct Problem {
  gemm::Routing routing;
  Logits logits;
  router::Problem router;
  Lists lists;
  int64_t tokens;
  int64_t choices = 1;
  int64_t experts = 1;
  int64_t global_experts = 0;    // With a map.
  int64_t identity_experts = 0;  // Their ids follow the others'.
  int64_t expected_routes;       // It steers tiling, and changes no result.

  // tile() gives each GEMM the format of A that goes with its weights.
  gemm::Matrix x;
  gemm::Operand x_smooth;  // [expert, column] factors, applied as x is quantised
  gemm::GemmDesc first;
  gemm::GemmDesc second;  // Without weights, there is only the first.
  gemm::Operand z;        // For training, by route; see training.h. Only for 16-bit weights.
  gemm::Matrix out;
  bool summed = false;  // Whether `out` has a row for each token, and not each route.

  bool fits_hopper = false;
  std::optional<gemm::Key> lacked_key = gemm::kHopperTall;  // See gemm::Workload.
  int64_t max_cores = 0;                                    // If set, the GEMMs take no more.
  int64_t max_workspace_bytes = 0;  // If set, tokens go in chunks that keep within it.
};

void tile(const Problem& problem, Plan& plan);

// What the backward pass shares with that.
int32_t cores_for(const Problem& problem, const Platform& platform);
const gemm::Config& choose_config(const Problem& problem, const gemm::Workload& workload,
                                  Plan& plan);

}  // namespace tilemoe::experts
