// The producer warp that chooses a block's work tiles, and loads their B by TMA.
#pragma once

#include "op_kernel/gemm/sm90/cluster.h"
#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/run_scheduler.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
class WeightProducer {
 public:
  __device__ WeightProducer(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                            const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(params),
        pipeline_(pipeline),
        aligned_(is_aligned(args, params)),
        maps_(args, params, tma),
        cluster_(params, pipeline),
        evict_first_(uniform(tma.evict_first ? 1 : 0) != 0) {}

  __device__ void run() {
    const auto await_routes = [late = params_.prefetch != PdlPrefetch::kWeights] {
      if (late) grid::await_previous();
    };
    // A single token's count of tiles is in the tiling, so it waits only where it reads an id.
    if (!args_.is_single_token()) await_routes();
    const auto scheduler = make_scheduler();
    PipelineState stage{pipeline_.stages()};
    int index = cluster_.index();
    PipelineState slot{kTileSlots};
    for (;; slot.advance()) {
      const WorkTile work = index < scheduler.count() ? scheduler.at(index, await_routes)
                                                      : WorkTile{{.rows = kNoRows}};
      pipeline_.done(slot.index).wait(slot.phase ^ 1);
      if (wave::lane() == 0) pipeline_.work(slot.index) = work;
      pipeline_.arrive_as_warp(pipeline_.posted(slot.index));

      const int rows = uniform(work.tile.rows);
      if (rows == kNoRows) break;
      const int k_blocks = uniform(work.has_stages() ? params_.k_blocks : 0);
      const int last_lap = greatest(k_blocks - pipeline_.stages(), 0);
      const Boxes boxes = boxes_of(work);
      const bool multicast = cluster_.paired() && aligned_ && uniform(int{work.multicast}) != 0;
      pipeline_.mapped().wait(0);
      load(boxes, {0, last_lap, 1}, multicast, stage);
      // The atomic's latency hides behind the last k-blocks. Were the next tile drawn any sooner,
      // tiles would start out of order.
      const bool draws = args_.listed() && cluster_.rank() == 0 && wave::lane() == 0;
      const int drawn = draws ? args_.advance_tile_counter() : index;
      load(boxes, {last_lap, k_blocks, 1}, multicast, stage);
      index = uniform(cluster_.broadcast(uniform(drawn))) + cluster_.count();
    }
    // A block stays until what it multicast has been used.
    if (cluster_.paired()) {
      slot.advance();
      pipeline_.done(slot.index).wait(slot.phase ^ 1);
      cluster_.meet();
    }
    grid::await_previous();
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr bool kCanPair = config_of(kKey).clusters;
  static constexpr int kBoxRows = TensorMaps<kKey, kTransposed>::kBoxRows;
  static constexpr int kBoxes = Pipeline<kKey>::kBRows / kBoxRows;

  __device__ const GemmDesc& desc() const { return params_.desc; }

  __device__ auto make_scheduler() const {
    if constexpr (kCanPair) {
      return RunScheduler<kRows>(args_, params_, cluster_.rank());
    } else {
      return TileScheduler(args_, params_);
    }
  }

  // Where each of a stage's boxes starts in its tensor map, at the first k-block. One that reaches
  // past column n - 1 gets what follows in memory, or zeros. The epilogue drops those accumulators.
  struct Boxes {
    int bytes[kBoxes];
    int rows[kBoxes];
  };

  __device__ Boxes boxes_of(const WorkTile& work) const {
    const int first = work.tile.expert * maps_.rows_per_expert();
    Boxes boxes{};
    TILEMOE_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      if constexpr (kTransposed) boxes.bytes[box] = uniform(2 * box_start(params_, work, box));
      boxes.rows[box] = uniform(kTransposed ? first : first + work.column) +
                        (kTransposed ? 0 : box * to_second_box_);
    }
    return boxes;
  }

  __device__ void load(const Boxes& boxes, Stride<int> k_blocks, bool multicast,
                       PipelineState& stage) {
    constexpr int kBoxBytes = kBoxRows * kKBlockBytes;
    for (const int k_block : k_blocks) {
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      const hopper::Barrier full = pipeline_.full(stage.index);
      std::byte* to = Pipeline<kKey>::row(stage.index, kRows);
      if (multicast) cluster_.meet();
      if (hopper::elected()) {
        full.arrive_expecting(aligned_ ? kBoxes * kBoxBytes : 0);
        TILEMOE_UNROLL
        for (int box = 0; box < kBoxes && aligned_; ++box) {
          const std::byte* map = box == 0 ? first_map_ : second_map_;
          const int byte = boxes.bytes[box] + (kTransposed ? 0 : k_block * kKBlockBytes);
          const int row = boxes.rows[box] + (kTransposed ? k_block * kBoxRows : 0);
          if (!multicast) {
            hopper::tma_load(to + box * kBoxBytes, map, byte, row, full, evict_first_);
          } else if (box % 2 == cluster_.rank()) {
            hopper::tma_multicast(to + box * kBoxBytes, map, byte, row, full);
          }
        }
      }
      wave::sync();
      stage.advance();
    }
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool aligned_;
  const TensorMaps<kKey, kTransposed> maps_;
  Cluster<kKey> cluster_;
  const std::byte* const first_map_ = uniform(maps_[0]);
  const std::byte* const second_map_ = uniform(maps_[maps_.count() - 1]);
  const bool evict_first_;
  const int to_second_box_ = uniform(desc().gate == Gate::kNone     ? kBoxRows
                                     : desc().gate == Gate::kHalves ? desc().n
                                                                    : 0);
};

}  // namespace tilemoe::gemm
