// The routes of a few tokens, which the weight producer groups by expert in place of a sort.
//
// Lane i has route i. A row tile is the routes that name one expert, and RowTile::first is then not
// a position, but a mask of them.
#pragma once

#include "op_kernel/gemm/scheduler.h"
#include "tiling/gemm/configs.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class FewRoutes {
 public:
  __device__ static bool apply(const KernelArgs& args) { return kGroups && args.has_few_routes(); }

  // Any thread may ask for a tile's route.
  __device__ static Route route(const KernelArgs& args, const RowTile& tile, int row) {
    if (!apply(args)) return args.route(tile, row);
    auto mask = static_cast<uint32_t>(tile.first);
    for ([[maybe_unused]] const int skipped : one_by_one(row)) mask &= mask - 1;
    return args.route(lowest_bit(mask));
  }

  // A whole warp reads the ids, if this applies. `await` is as for KernelArgs::run.
  template <class Await>
  __device__ FewRoutes(const KernelArgs& args, Await await) {
    if (!apply(args)) return;
    const int last = args.last_route().index;
    expert_ = args.expert_of(args.route(least(wave::lane(), last)), await);
    if (wave::lane() > last) expert_ = -1;
    const uint32_t before = (1U << wave::lane()) - 1;
    const auto alike = static_cast<uint32_t>(wave::match(expert_));
    const bool starts_tile = expert_ >= 0 && count_bits(alike & before) % kRows == 0;
    const auto starts = static_cast<uint32_t>(wave::ballot(starts_tile));
    routes_ = alike & ~before;
    tile_ = starts_tile ? count_bits(starts & before) : -1;
    tiles_ = count_bits(starts);
  }

  __device__ int row_tiles() const { return tiles_; }

  // The work tile of that number.
  __device__ WorkTile at(const GemmParams& params, unsigned index) const {
    const int lane = wave::first(wave::ballot(tile_ == static_cast<int>(index % tiles_)));
    const uint32_t routes = wave::shuffle(routes_, lane);
    const RowTile tile{wave::shuffle(expert_, lane), static_cast<int32_t>(routes),
                       least(count_bits(routes), kRows)};
    return {tile, static_cast<int32_t>(index / tiles_) * params.work_columns};
  }

 private:
  static constexpr bool kGroups = config_of(kKey).groups_routes();
  static constexpr int kRows = config_of(kKey).tile.rows;
  static_assert(kFewRoutes == wave::kSize);

  int32_t expert_ = -1;
  uint32_t routes_ = 0;  // The lane's own and the later ones of its expert.
  int tile_ = -1;        // The row tile that starts with the lane's route, if any.
  int tiles_ = 0;
};

}  // namespace tilemoe::gemm
