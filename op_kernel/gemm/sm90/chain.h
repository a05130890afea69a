// Lets the second GEMM fill the cores that the first leaves idle as it ends.
//
// Persistent blocks run out of work tiles at different times. The next launch's blocks take their
// places (PDL), but would then wait for the whole grid. Both GEMMs go through the row tiles in
// order, so by then the early ones are long complete. For the first half of the row tiles:
//
//   first GEMM    Once the consumers have stored a work tile, as done[slot] shows, the setup warp
//                 adds 1 to its row tile's count, with a release.
//   second GEMM   The row producers wait for that count to be full, with an acquire, in place of
//                 the PDL wait. Its other warps read nothing that the first GEMM writes.
//
// For the other half they make the PDL wait, and only then admit the next launch. The launch that
// lists the row tiles zeroes the counts.
//
// A launch starts early only when every block of the one before is running or has ended, so the
// counts do fill; if launches run one at a time, they are full. Should a count be late all the
// same, the row producers give up on it and make the PDL wait.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

// WorkTile::link for a row tile.
__device__ inline int32_t link_of(const KernelArgs& args, int row_tile, int row_tiles) {
  return args.chained() && row_tile < row_tiles / 2 ? row_tile : -1;
}

// The setup warp's part.
template <int32_t kKey>
class ChainSignal {
 public:
  __device__ ChainSignal(const KernelArgs& args, const Pipeline<kKey>& pipeline)
      : args_(args), pipeline_(pipeline) {}

  // Signals the work tile before this one, once that is done.
  __device__ void follow_with(const WorkTile& work, const PipelineState& slot) {
    if (link_ >= 0) {
      pipeline_.done(slot_.index).sleep(slot_.phase);
      if (wave::lane() == 0) hopper::add_release(args_.finished(link_), 1);
    }
    link_ = args_.is_first_gemm() && work.tile.rows > 0 ? work.link : -1;
    slot_ = slot;
  }

 private:
  const KernelArgs& args_;
  const Pipeline<kKey>& pipeline_;
  int32_t link_ = -1;
  PipelineState slot_{kTileSlots};
};

// The row producers' part: waits until a work tile's rows of A may be read.
__device__ inline void await_rows(const KernelArgs& args, const GemmParams& params,
                                  const WorkTile& work) {
  constexpr int kMostPolls = 1024;
  const bool linked = !args.is_first_gemm() && work.link >= 0;
  for ([[maybe_unused]] const int poll : one_by_one(linked ? kMostPolls : 0)) {
    if (hopper::load_acquire(args.finished(work.link)) >= params.first_gemm_tiles) return;
  }
  grid::take_turn();
}

}  // namespace tilemoe::gemm
