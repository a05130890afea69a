// Turns descriptions of GEMMs into launches.
#pragma once

#include <cstdint>

#include "tiling/gemm/heuristics.h"
#include "tiling/gemm/slabs.h"
#include "tiling/plan.h"

namespace tilemoe::gemm {

// The launches of a workload's GEMMs, which share a schedule and a configuration.
class Launches {
 public:
  // `row_tiles` is the most that the schedule can have. `slabs` are the last GEMM's.
  Launches(const Config& config, const Workload& workload, const Schedule& schedule,
           int64_t row_tiles, Plan& plan, Slabs slabs = {});

  // Adds the launch of the workload's GEMM number `index`, with a tiling struct of its own. With
  // Config::saves_z(), it may also write to `z` what its activation takes.
  void add(int32_t index, const Matrix& a, const Matrix& d, PdlPrefetch prefetch,
           const Operand& z = {});

  // Chained GEMMs will overlap only on the first `positions` of the schedule's order.
  void link_only(int32_t positions) { linked_positions_ = positions; }

  // What add() would add, for a caller whose kernel does more than the GEMM.
  struct Described {
    Tiling tiling;
    Launch launch;
  };
  Described describe(int32_t index, const Matrix& a, const Matrix& d, PdlPrefetch prefetch,
                     const Operand& z = {}) const;

 private:
  // How one GEMM's work is cut and shared out.
  struct Grid {
    int32_t per_core;  // Blocks.
    int32_t strip;     // The tiles of columns in a work tile.
    int32_t work_per_row_tile;
    int32_t blocks;
  };
  Grid grid_of(int32_t index) const;

  Slabs slabs_of(int32_t index) const;
  Links links() const;
  L2Hints l2_hints(int32_t index, const Grid& grid, PdlPrefetch prefetch) const;
  int64_t map_bytes_before(int64_t index) const;

  const Config& config_;
  const Workload& workload_;
  const Schedule& schedule_;
  const int64_t row_tiles_;
  Plan& plan_;
  const Slabs slabs_;
  TmaParams tma_{};
  int32_t linked_positions_ = INT32_MAX;
};

}  // namespace tilemoe::gemm
