// Lets the second GEMM fill the cores that the first leaves idle as it ends.
//
// Persistent blocks run out of work tiles at different times. The next launch's blocks take their
// places (PDL), but would then wait for the whole grid. Both GEMMs go through the row tiles in
// order, so by then the early ones are long complete. Enough of those to fill that time are linked:
//
//   first GEMM    Once the consumers have stored a work tile, as done[slot] shows, the setup warp
//                 adds 1 to its row tile's count, with a release.
//   second GEMM   The row producers wait for that count to be full, with an acquire, in place of
//                 the PDL wait. Its other warps read nothing that the first GEMM writes.
//
// For the other row tiles they make the PDL wait. The second GEMM admits the next launch at once,
// since the first has waited for all before it. The launch that lists the tiles zeroes the counts.
//
// The wide consumers store a tile beside the next one, or after the last. So there the setup warp
// waits for one more slot, and the work tile of kNoRows is done once they have stored all.
//
// A launch starts early only when every block of the one before is running or has ended, so the
// counts do fill; if launches run one at a time, they are full. Should a count be late all the
// same, the row producers give up on it and make the PDL wait.
//
// experts/sm90/sum_slabs.hip follows the second GEMM likewise. That GEMM then defers no stores, so
// that its rows spend less time in L2.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

// WorkTile::link for row tile `number` of `count`.
__device__ inline int32_t link_of(const Links& links, const RowTile& tile, int number, int count) {
  const bool early = number < least(links.row_tiles, count / 2);
  return early && tile.first + tile.rows <= links.positions ? number : -1;
}

// The setup warp's part. In a second GEMM with slabs it counts each one's work tiles.
template <int32_t kKey>
class ChainSignal {
 public:
  __device__ ChainSignal(const KernelArgs& args, const GemmParams& params,
                         const Pipeline<kKey>& pipeline)
      : args_(args), params_(params), pipeline_(pipeline) {}

  // Signals the work tile that is stored when the one before this is done.
  __device__ void follow_with(const WorkTile& work, const PipelineState& slot) {
    signal();
    const int32_t count = work.tile.rows > 0 ? count_of(work) : -1;
    due_ = kDefers && !has_slabs() ? deferred_ : count;
    deferred_ = count;
    slot_ = slot;
    if (kDefers && work.tile.rows == kNoRows) signal();
  }

 private:
  static constexpr bool kDefers = Pipeline<kKey>::kDefersStores;
  static constexpr bool kSlabs = config_of(kKey).slabs;

  __device__ bool has_slabs() const { return kSlabs && params_.slabs; }

  // The row tile or the slab that a work tile counts towards, or -1.
  __device__ int32_t count_of(const WorkTile& work) const {
    if (has_slabs()) return work.column / Pipeline<kKey>::kBRows;
    return args_.is_first_gemm() ? work.link : -1;
  }

  __device__ void signal() const {
    if (due_ < 0) return;
    pipeline_.done(slot_.index).sleep(slot_.phase);
    if (wave::lane() == 0)
      hopper::add_release(has_slabs() ? args_.stored_tiles(due_) : args_.finished(due_), 1);
  }

  const KernelArgs& args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  int32_t due_ = -1;  // Once slot_ is done.
  int32_t deferred_ = -1;
  PipelineState slot_{kTileSlots};
};

// The row producers' part: waits until a work tile's rows of A may be read.
template <int32_t kKey>
__device__ void await_rows(const KernelArgs& args, const GemmParams& params, const WorkTile& work) {
  constexpr int kMostPolls = 1024;
  const bool linked = Pipeline<kKey>::kChains && !args.is_first_gemm() && work.link >= 0;
  for ([[maybe_unused]] const int poll : one_by_one(linked ? kMostPolls : 0)) {
    if (hopper::load_acquire(args.finished(work.link)) < params.links.work_tiles) continue;
    if constexpr (config_of(kKey).a_by_tma) hopper::acquire_for_tma();
    return;
  }
  grid::take_turn();
}

}  // namespace tilemoe::gemm
