// The launches that cut an expert op's routes into row tiles, and their place in the workspace.
#pragma once

#include <cstdint>

#include "tiling/experts/problem.h"

namespace tilemoe::experts {

// What a schedule's users ask of it. gemm::Schedule explains the fields that it shares.
struct ScheduleShape {
  int64_t tokens;  // Of a chunk.
  int32_t tile_rows;
  int32_t gemms;
  int32_t slabs = 0;
  bool unsorted = false;
  bool chains = false;        // Whether to chain the GEMMs, if the row tiles are listed.
  bool marks_routes = false;  // Whether rows that come by counts also get a RouteWeight.
};

struct PlannedSchedule {
  gemm::Schedule schedule;
  int64_t row_tiles;  // The most that it can have.
};

PlannedSchedule add_schedule(const Problem& problem, const ScheduleShape& shape, Plan& plan);

// Whole waves with a thread for each item, up to kHelperThreads.
int32_t helper_threads(int64_t items, const Platform& platform);

}  // namespace tilemoe::experts
