#include "tiling/experts/pack_weights.h"

#include "generated/pack_weights.h"
#include "generated/unpack_weights.h"
#include "tiling/experts/packing.h"

namespace tilemoe {
namespace {

template <class Call>
void tile_row_pairs(const Call& call, DType scale_dtype, Plan& plan) {
  constexpr int64_t kBlocksPerCore = 64;
  const int64_t rows = call.E * call.N;
  plan.make_tiling<pack::Tiling>() = {
      .packing = experts::packing_of(call),
      .rows = rows,
      .k = static_cast<int32_t>(call.K),
      .groups = static_cast<int32_t>(call.groups),
      .group_columns = Divisor::of(call.scale_group > 0 ? call.scale_group : 2 * call.K),
      .scale_dtype = scale_dtype,
  };
  if (rows == 0) return;
  const int64_t blocks = ceil_div(rows / 2 * pack::kTeam, pack::kThreads);
  plan.launches.push_back({0, plan.platform.blocks_for(blocks, kBlocksPerCore), pack::kThreads});
}

}  // namespace

void ops::pack_weights::tile(const Call& call, Plan& plan) {
  tile_row_pairs(call, call.Scale, plan);
}

void ops::unpack_weights::tile(const Call& call, Plan& plan) {
  tile_row_pairs(call, call.scale_dtype, plan);
}

}  // namespace tilemoe
