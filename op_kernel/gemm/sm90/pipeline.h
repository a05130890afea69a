// How a Hopper block's last team feeds the others. A block stays on its core and takes item after
// item, and the feeders run ahead across items by as many steps as the ring has stages.
//
// A wave gets through few instructions in a step's time, so each feeder has one job. The driver
// chooses items and fetches weights, two gatherers fetch rows, and the scribe writes the maps and
// then takes the notes.
//
//   Barrier       Completes when                          So that
//   mapped        the scribe has written the maps         the driver may fetch through them
//   posted[set]   the driver has chosen an item           all others may start on it
//   full[stage]   each gatherer's words and the copy      the multipliers may read the stage
//                 engine's weights are in
//   empty[stage]  each multiplying wave has left it       the feeders may fill it again
//   noted[set]    the scribe has noted the item           the multipliers may write it
//   done[set]     each multiplying or gathering wave is   the item after next may take the set
//                 through with it
//
// All count steps and items alike. Each use of a stage or a set is one phase of its barriers, and
// nobody can get a whole phase ahead, so a parity names the phase. An item of kNoRows is the last.
//
// The driver posts no other before it has waited for the last launch as the product's Lead asks. So
// whoever has an item may read its routes, and all that belongs to the weights.
//
// A block starts on the item of its own number, and draws a ticket for each further one. Items then
// start in their order however the blocks drift, which keeps the operands that they share in L2.
#pragma once

#include "op_kernel/gemm/epilogue_params.h"
#include "op_kernel/gemm/stage.h"
#include "op_kernel/platform/hopper.h"

namespace tilemoe::experts {

inline constexpr int kRowProducerThreads = 2 * wave::kSize;

// A value that all lanes have. Knowing that, the compiler keeps what follows from it in the
// registers that a wave shares, where the matrix units want their descriptors. Nor can it work the
// value out afresh in every step.
template <class T>
__device__ T uniform(T value) {
  return wave::shuffle(value, 0);
}

// Planning cannot see that a view is unaligned, which the copy engine does not allow.
__device__ inline bool is_aligned(const KernelArgs& args, const GemmParams& params) {
  const uint64_t bits =
      args.rows(params.in.values).alignment() | args.view(params.desc.weights).alignment();
  return uniform(static_cast<uint32_t>(bits)) % sizeof(Word) == 0;
}

inline constexpr int32_t kNoRows = -1;

// A place in a ring, and the parity of the laps so far.
struct PipelineState {
  int count;
  int index = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++index < count) return;
    index = 0;
    phase ^= 1;
  }
};

// The block's shared memory.
template <int32_t kKey>
class Pipeline {
 public:
  static constexpr int kRows = shape_of(kKey).rows;
  static constexpr int kBRows = shape_of(kKey).b_rows;
  static constexpr int kConsumerThreads = shape_of(kKey).waves() * wave::kSize;
  static constexpr int kSpans = 4;
  static constexpr int kScaleSpan = kBRows / kSpans;  // Channels that share a block's scale.
  static constexpr int kSets = 2;

  __device__ explicit Pipeline(const SharedLayout& layout) : layout_(layout) {}

  __device__ int stages() const {
    return kKey == kHopperWide ? shape_of(kKey).most_stages : layout_.stages;
  }

  // By the whole block. A wave's lanes would make their barriers one after another, so all waves
  // take some.
  __device__ void open() const {
    constexpr int kWaves = kConsumerThreads / wave::kSize;
    if (const int i = block::thread(); i < kSpans * stages())
      scales(i / kSpans)[kRows + i % kSpans] = 1;
    if (wave::lane() == 0) {
      for (const int stage : block::by_wave(stages())) {
        full(stage).init(kRowProducerThreads + 1);
        empty(stage).init(kWaves);
      }
      if (const int set = wave::count() - 1 - wave::index(); set < kSets) {
        posted(set).init(1);
        prepared(set).init(wave::kSize);
        done(set).init(kWaves + kRowProducerThreads / wave::kSize);
      } else if (set == kSets) {
        mapped().init(1);
        meeting().init(kConsumerThreads);
      }
      hopper::publish_barriers();
    }
    block::sync();
  }

  __device__ hopper::Barrier posted(int set) const { return barrier(set); }
  __device__ hopper::Barrier prepared(int set) const { return barrier(2 + set); }
  __device__ hopper::Barrier done(int set) const { return barrier(4 + set); }
  __device__ hopper::Barrier meeting() const { return barrier(6); }  // Of the multipliers alone.
  __device__ hopper::Barrier mapped() const { return barrier(7); }
  __device__ hopper::Barrier full(int stage) const { return barrier(8 + 2 * stage); }
  __device__ hopper::Barrier empty(int stage) const { return barrier(9 + 2 * stage); }

  // A stage holds the tile's rows, and then its channels.
  __device__ static std::byte* row(int stage, int row = 0) {
    auto* base = static_cast<std::byte*>(block::shared_base());
    const uint32_t slack = -shared_address(base) % kStageAlignment;
    return base + slack + (stage * (kRows + kBRows) + row) * kKBlockBytes;
  }

  // The same, for the matrix units.
  __device__ static hopper::Swizzled operand(int stage, int first_row = 0) {
    return hopper::Swizzled::at(shared_address(row(0)))
        .from_row(stage * (kRows + kBRows) + first_row);
  }

  __device__ std::byte* map_scratch() const { return row(stages()); }

  // Of each row, and then of each span of channels. Without block scales those stay 1.
  __device__ float* scales(int stage) const {
    return block::shared(layout_.scales) + stage * (kRows + kSpans);
  }

  __device__ WorkTile& work(int set) const { return block::shared(layout_.items)[set]; }
  __device__ const SharedLayout& layout() const { return layout_; }

  __device__ EpilogueParams epilogue_params(const KernelArgs& args, const GemmParams& params,
                                            int set) const {
    return {args, params, layout_, {kRows, kBRows}, set};
  }

  // For the whole wave, once all its lanes are through.
  __device__ static void leave(hopper::Barrier barrier) {
    wave::sync();
    if (hopper::elected()) barrier.arrive();
  }

 private:
  __device__ hopper::Barrier barrier(int index) const {
    return hopper::Barrier(block::shared(layout_.barriers) + index);
  }

  const SharedLayout& layout_;
};

}  // namespace tilemoe::experts
