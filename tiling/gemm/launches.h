// Turns descriptions of GEMMs into launches.
#pragma once

#include <cstdint>

#include "tiling/gemm/heuristics.h"
#include "tiling/plan.h"

namespace tilemoe::gemm {

// The launches of a workload's GEMMs, which share a schedule and the shape of their blocks.
class Launches {
 public:
  // `row_tiles` is the most that the schedule can have.
  Launches(const Config& config, const Workload& workload, const Schedule& schedule,
           int64_t row_tiles, Plan& plan);

  // The columns of D that one block computes together.
  int32_t tile_columns(const GemmDesc& desc) const {
    return config_.tile.b_rows / desc.b_rows_per_column();
  }

  // Adds the launch of the workload's GEMM number `index`, with a tiling struct of its own. With
  // Config::saves_z(), it may also write to `z` what its activation takes.
  void add(int32_t index, const Matrix& a, const Matrix& d, PdlPrefetch prefetch,
           const Operand& z = {});

  // What add() would add, for a caller whose kernel does more than the GEMM.
  struct Described {
    Tiling tiling;
    Launch launch;
  };
  Described describe(int32_t index, const Matrix& a, const Matrix& d, PdlPrefetch prefetch,
                     const Operand& z = {}) const;

 private:
  int32_t work_per_row_tile(const GemmDesc& desc) const {
    return ceil_div(desc.n, tile_columns(desc)) * desc.splits();
  }

  int64_t map_bytes_per_gemm() const {
    return int64_t{max_blocks_} * kTensorMapsPerBlock * kTensorMapBytes;
  }

  const Config& config_;
  const Workload& workload_;
  const Schedule& schedule_;
  const int64_t row_tiles_;
  Plan& plan_;
  SharedMemory shared_{};
  int32_t max_blocks_;
  TmaParams tma_{};
};

}  // namespace tilemoe::gemm
