// A cluster of two blocks, as their weight producers see it. No other warp knows of the cluster.
//
// Where both blocks need the same B, each loads half of every stage and multicasts it. A producer
// that finds its own stage empty meets the other before it loads, and so knows that both are. The
// blocks take work tiles of equally many k-blocks, so their stages keep the same numbers.
//
//   mbarrier   Completes when                               So that
//   met[turn]  the other producer has come to a meeting     this one may write to the other block
//   drawn      the first block's st.async has arrived       the second may read the tile's number
//
// A producer can be one meeting ahead of the other, but not two, so two mbarriers take turns.
// All that one block sends, the other waits for; so neither is written to after it has ended.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class Cluster {
 public:
  __device__ Cluster(const GemmParams& params, const Pipeline<kKey>& pipeline)
      : pipeline_(pipeline), paired_(kCanPair && params.paired) {}

  __device__ bool paired() const { return paired_; }
  __device__ int rank() const { return paired_ ? block::index() % 2 : 0; }
  __device__ int index() const { return block::index() >> (paired_ ? 1 : 0); }
  __device__ int count() const { return block::count() >> (paired_ ? 1 : 0); }

  // Returns once the other block's producer has come to the same meeting.
  __device__ void meet() {
    wave::sync();
    if (hopper::elected()) pipeline_.met(turn_.index).arrive_in(rank() ^ 1);
    pipeline_.met(turn_.index).wait(turn_.phase);
    turn_.advance();
  }

  // The first block's value, in both. The meeting shows that the second has read the one before.
  __device__ int32_t broadcast(int32_t value) {
    if (!paired_) return value;
    int32_t* mailbox = block::shared(pipeline_.layout().drawn);
    meet();
    if (rank() == 0) {
      if (hopper::elected()) pipeline_.drawn().send(1, mailbox, value);
      return value;
    }
    if (hopper::elected()) pipeline_.drawn().arrive_expecting(sizeof(value));
    pipeline_.drawn().wait(drawn_phase_);
    drawn_phase_ ^= 1;
    return *mailbox;
  }

 private:
  static constexpr bool kCanPair = config_of(kKey).clusters;

  const Pipeline<kKey>& pipeline_;
  const bool paired_;
  PipelineState turn_{2};
  uint32_t drawn_phase_ = 0;
};

}  // namespace tilemoe::gemm
