// The pipeline of the weight gradient's GEMM on Hopper: warp specialised and persistent, as
// pipeline.h's is.
//
// wgmma takes both operands as they lie, with k across rows. A stage has a box of 64 routes by 64
// columns for each 64 of A's columns, and then of B's. If B's rows are in order, the producer warps
// have these jobs; otherwise all four gather both operands, and the last then sums.
//
//   two warps   gather A by cp.async; see gradient_producer.h
//   one warp    loads B by TMA; see gradient_boxes.h
//   one warp    computes the TokenSums, if there are any; see token_sums.h
//
// The two blocks of a cluster take tiles with the same B, and each multicasts half of its boxes.
//
//   mbarrier           Completes when
//   full[stage]        every gathering thread's copies and TMA's bytes are in
//   empty[stage]       each consumer warp has left it, in both blocks if they multicast
//   filled[warpgroup]  its warps have written a box of D; see gradient_rows.h
//   freed[warpgroup]   that box is sent, and TMA has read the one before
//
// Both sides find the block's tiles by themselves, so the producers run ahead across tiles. An
// expert of 500 routes has only eight k-blocks, so little may come between two tiles' wgmmas.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/ragged_rows.h"
#include "op_kernel/gemm/weight_gradient.h"

namespace tilemoe::gemm {

// The stages and the accumulators are those of the wide key, which has the same tile.
using GradientStages = Pipeline<kHopperWide>;
static_assert(GradientStages::kRows == kHopperWeightGradient.rows &&
              GradientStages::kBRows == kHopperWeightGradient.columns &&
              GradientStages::kConsumerThreads + hopper::kWarpgroupThreads ==
                  kHopperWeightGradient.threads);

// The block's tiles, one after another. Finding an expert's routes takes a chain of loads, so a
// warp's lanes do that for wave::kSize tiles at once.
class GradientTiles {
 public:
  __device__ GradientTiles(const KernelArgs& args, const WeightGradientTiling& tiling)
      : args_(args), tiling_(tiling) {
    look_ahead();
  }

  __device__ bool done() const { return index(0) >= gradient_tiles(tiling_); }

  __device__ void advance() {
    if (++turn_ % wave::kSize == 0) look_ahead();
  }

  __device__ int number() const { return index(0); }

  // There are none once it is done.
  __device__ RowTile routes() const { return {0, current(routes_.first), current(routes_.rows)}; }

 private:
  __device__ int index(int ahead) const {
    const int shift = tiling_.paired ? 1 : 0;
    return (block::index() >> shift) + static_cast<int>(turn_ + ahead) * (block::count() >> shift);
  }

  __device__ int32_t current(int32_t by_lane) const {
    return wave::broadcast(by_lane, static_cast<int>(turn_ % wave::kSize));
  }

  __device__ void look_ahead() {
    const int own = index(wave::lane());
    routes_ = own < gradient_tiles(tiling_) ? args_.routes_of(tiling_.expert_tiles.quotient(own))
                                            : RowTile{};
    wave::sync();
  }

  const KernelArgs& args_;
  const WeightGradientTiling& tiling_;
  unsigned turn_ = 0;
  RowTile routes_{};
};

// The first threads of the producer warpgroup. A alone needs only half of them.
constexpr int gathering_threads(bool b_by_tma) {
  return hopper::kWarpgroupThreads / (b_by_tma ? 2 : 1);
}

class GradientPipeline {
 public:
  static constexpr int kStages = kHopperWeightGradient.max_stages;
  static constexpr int kMapOfB = 0;
  static constexpr int kMapOfD = 1;  // And the next, one for each consumer warpgroup.

  __device__ GradientPipeline(const KernelArgs& args, const WeightGradientTiling& tiling)
      : args_(args), tiling_(tiling) {}

  // Whether cp.async and TMA can load the operands. Planning sees no addresses.
  __device__ bool aligned() const {
    return uniform(int{is_words(desc().a) && is_words(desc().b)}) != 0;
  }

  // The bytes from one of B's rows to the next, or 0 if they have to be gathered.
  __device__ int64_t pitch_of_b() const {
    const View b = args_.view(desc().b);
    const Route last = args_.last_route();
    const int64_t pitch = last.choice == 0 ? b.strides.outer : b.strides.inner;
    const bool even = b.at(last.token, last.choice) - b.at(0) == last.index * pitch;
    const bool fits = last.index >= 0 && pitch > 0 && pitch < RaggedRows::kMaxPitch;
    return aligned() && tiling_.b_in_order && even && fits ? pitch : 0;
  }

  __device__ bool multicasts() const {
    return uniform(int{pitch_of_b() > 0 && tiling_.paired}) != 0;
  }

  // The whole block calls it.
  __device__ void init() const {
    const int producers = pitch_of_b() > 0 ? gathering_threads(true) + 1 : gathering_threads(false);
    const int releasers = GradientStages::kConsumerWarps * (multicasts() ? 2 : 1);
    if (const int i = block::thread(); i < kStages) {
      full(i).init(producers);
      empty(i).init(releasers);
      if (i < 2) filled(i).init(hopper::kWarpgroupThreads / wave::kSize);
      if (i < 2) freed(i).init(1);
      hopper::publish_barriers();
    }
    tiling_.paired ? hopper::cluster_sync() : block::sync();
  }

  __device__ hopper::Barrier full(int stage) const { return barrier(2 * stage); }
  __device__ hopper::Barrier empty(int stage) const { return barrier(2 * stage + 1); }
  __device__ hopper::Barrier filled(int warpgroup) const {
    return barrier(2 * (kStages + warpgroup));
  }
  __device__ hopper::Barrier freed(int warpgroup) const {
    return barrier(2 * (kStages + warpgroup) + 1);
  }

  // kStagedBytes, through which D leaves. Before that, tensor maps are built there.
  __device__ static std::byte* staging() { return GradientStages::row(kStages); }

  __device__ std::byte* map(int which) const {
    std::byte* maps = args_.scratch(tiling_.maps);
    const auto slack = -reinterpret_cast<uintptr_t>(maps) % kTensorMapBytes;
    return maps + slack + (kGradientMaps * block::index() + which) * kTensorMapBytes;
  }

 protected:
  __device__ const WeightGradientDesc& desc() const { return tiling_.desc; }

  // The block's tile of that number.
  __device__ GradientTile tile_at(int number) const {
    GradientTile tile = gradient_tile(tiling_, kHopperWeightGradient, number);
    if (tiling_.paired) tile.row = 2 * tile.row + block::index() % 2 * GradientStages::kRows;
    return tile;
  }

  const KernelArgs& args_;
  const WeightGradientTiling& tiling_;

 private:
  // Whether an operand's rows are aligned, and its words can be counted in 32 bits.
  __device__ bool is_words(const Operand& operand) const {
    const View rows = args_.view(operand);
    const Route last = args_.last_route();
    const uint64_t bytes = last.token * rows.strides.outer + last.choice * rows.strides.inner;
    return rows.alignment() % sizeof(Word) == 0 && bytes / sizeof(Word) <= UINT32_MAX;
  }

  __device__ hopper::Barrier barrier(int index) const { return hopper::Barrier(barriers_ + index); }

  uint64_t* const barriers_ = uniform(block::shared(tiling_.barriers));
};

// The block's k-blocks, one after another through its tiles.
class GradientKBlocks : GradientPipeline {
 public:
  __device__ explicit GradientKBlocks(const GradientPipeline& pipeline)
      : GradientPipeline(pipeline) {
    find_routes();
  }

  __device__ bool done() const { return tiles_.done(); }
  __device__ const GradientTile& tile() const { return tile_; }

  // There are none once it is done, and it may still advance.
  __device__ RowTile routes() const { return {0, left_.first, least(left_.rows, kKBlockRoutes)}; }

  __device__ void advance() {
    left_.first += routes().rows;
    left_.rows = greatest(left_.rows - kKBlockRoutes, 0);
    if (left_.rows > 0 || done()) return;
    tiles_.advance();
    find_routes();
  }

 private:
  __device__ void find_routes() {
    while (!done() && (left_ = tiles_.routes()).rows == 0) tiles_.advance();
    tile_ = tile_at(tiles_.number());
  }

  GradientTiles tiles_{args_, tiling_};
  GradientTile tile_{};
  RowTile left_{};
};

}  // namespace tilemoe::gemm
