// The producer warp that chooses a block's work tiles, and loads their B.
#pragma once

#include "op_kernel/gemm/sm90/cluster.h"
#include "op_kernel/gemm/sm90/l2_hints.h"
#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/run_scheduler.h"

namespace tilemoe::gemm {

// `Loader` fills B's side of the stages: a BoxLoader, or for packed weights a PanelLoader.
template <int32_t kKey, class Loader>
class WeightProducer {
 public:
  __device__ WeightProducer(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                            const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(params),
        pipeline_(pipeline),
        loader_(args, params, tma, pipeline),
        cluster_(params, pipeline) {}

  __device__ void run() {
    const auto await_routes = [late = params_.prefetch != PdlPrefetch::kWeights] {
      if (late) grid::await_previous();
    };
    // With no list of tiles to read, it waits only where it reads an id.
    if (!args_.is_unsorted()) await_routes();
    const FewRoutes<kKey> few(args_, await_routes);
    const auto scheduler = make_scheduler();
    const auto work_at = [&](int index) {
      constexpr WorkTile kNone{{.rows = kNoRows}};
      if (few.apply(args_))
        return index < few.row_tiles() * params_.work_per_row_tile ? few.at(params_, index) : kNone;
      return index < scheduler.count() ? choose(scheduler, index, await_routes) : kNone;
    };
    PipelineState stage{pipeline_.stages()};
    int index = cluster_.index();
    PipelineState slot{kTileSlots};
    for (;; slot.advance()) {
      const WorkTile work = work_at(index);
      pipeline_.done(slot.index).wait(slot.phase ^ 1);
      if (wave::lane() == 0) pipeline_.work(slot.index) = work;
      pipeline_.arrive_as_warp(pipeline_.posted(slot.index));

      const int rows = uniform(work.tile.rows);
      if (rows == kNoRows) break;
      if (kHints && rows > 0 && index == cluster_.index()) prefetch_first(args_, params_, work);
      const int drawn = load(work, index, stage);
      index = uniform(cluster_.broadcast(uniform(drawn))) + cluster_.count();
    }
    if constexpr (kHints) prefetch_next(args_, params_);
    // A block stays until what it multicast has been used.
    if (cluster_.paired()) {
      slot.advance();
      pipeline_.done(slot.index).wait(slot.phase ^ 1);
      cluster_.meet();
    }
    grid::await_previous();
  }

 private:
  static constexpr bool kHints = kKey == kHopperNarrow || kKey == kHopperNarrowTransposed;
  static constexpr bool kByRuns = config_of(kKey).clusters || config_of(kKey).packed;

  template <class Scheduler, class Await>
  __device__ WorkTile choose(const Scheduler& scheduler, int index, Await await) const {
    WorkTile work = scheduler.at(index, await);
    if constexpr (!kByRuns && Pipeline<kKey>::kChains)
      work.link = link_of(params_.links, work.tile, scheduler.place_of(index).row_tile,
                          scheduler.row_tiles());
    return work;
  }

  // Loads a work tile's B. Meanwhile it draws the next, and returns that number or else `index`.
  __device__ int load(const WorkTile& work, int index, PipelineState& stage) {
    const int k_blocks = uniform(work.has_stages() ? params_.k_blocks : 0);
    const int stages = ceil_div(k_blocks, pipeline_.kStageKBlocks);
    const int last_lap = greatest(stages - pipeline_.stages(), 0);
    const bool draws = args_.listed() && cluster_.rank() == 0 && wave::lane() == 0;
    int drawn = index;
    pipeline_.for_each_tile(params_, work, [&](const WorkTile& tile) {
      const auto source = loader_.locate(tile, cluster_);
      loader_.load(source, {0, last_lap, 1}, cluster_, stage);
      // The atomic's latency hides behind the last k-blocks. Were the next tile drawn any sooner,
      // tiles would start out of order.
      const bool last =
          !config_of(kKey).strips || tile.column + params_.tile_columns >=
                                         least(work.column + params_.work_columns, params_.desc.n);
      if (draws && last) drawn = hopper::draw(args_.tile_counter());
      loader_.load(source, {last_lap, stages, 1}, cluster_, stage);
    });
    return drawn;
  }

  __device__ auto make_scheduler() const {
    if constexpr (kByRuns) {
      return RunScheduler<kKey>(args_, params_, cluster_.rank());
    } else {
      return TileScheduler(args_, params_);
    }
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const Loader loader_;
  Cluster<kKey> cluster_;
};

}  // namespace tilemoe::gemm
