// Plain weights in the pipeline: the weight producer loads them as boxes of a tensor map.
#pragma once

#include "op_kernel/gemm/sm90/cluster.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
class BoxLoader {
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kBoxRows = TensorMaps<kKey, kTransposed>::kBoxRows;
  static constexpr int kBoxes = Pipeline<kKey>::kBRows / kBoxRows;

 public:
  __device__ BoxLoader(const KernelArgs& args, const GemmParams& params, const TmaParams& tma,
                       const Pipeline<kKey>& pipeline)
      : params_(params),
        pipeline_(pipeline),
        aligned_(is_aligned(args, params)),
        maps_(args, params, tma),
        evict_first_(uniform(tma.evict_first ? 1 : 0) != 0) {}

  // Where each of a stage's boxes starts in its tensor map, at the first k-block. One that reaches
  // past column n - 1 gets what follows in memory, or zeros. The epilogue drops those accumulators.
  struct Boxes {
    int bytes[kBoxes];
    int rows[kBoxes];
    bool multicast;
  };

  __device__ Boxes locate(const WorkTile& work, const Cluster<kKey>& cluster) const {
    const int first = work.tile.expert * maps_.rows_per_expert();
    Boxes boxes{};
    TILEMOE_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      if constexpr (kTransposed) boxes.bytes[box] = uniform(2 * box_start(params_, work, box));
      boxes.rows[box] = uniform(kTransposed ? first : first + work.column) +
                        (kTransposed ? 0 : box * to_second_box_);
    }
    boxes.multicast = cluster.paired() && aligned_ && uniform(int{work.multicast}) != 0;
    pipeline_.mapped().wait(0);
    return boxes;
  }

  __device__ void load(const Boxes& boxes, Stride<int> k_blocks, Cluster<kKey>& cluster,
                       PipelineState& stage) const {
    constexpr int kBoxBytes = kBoxRows * kKBlockBytes;
    for (const int k_block : k_blocks) {
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      const hopper::Barrier full = pipeline_.full(stage.index);
      std::byte* to = Pipeline<kKey>::row(stage.index, kRows);
      if (boxes.multicast) cluster.meet();
      if (hopper::elected()) {
        full.arrive_expecting(aligned_ ? kBoxes * kBoxBytes : 0);
        TILEMOE_UNROLL
        for (int box = 0; box < kBoxes && aligned_; ++box) {
          const std::byte* map = box == 0 ? first_map_ : second_map_;
          const int byte = boxes.bytes[box] + (kTransposed ? 0 : k_block * kKBlockBytes);
          const int row = boxes.rows[box] + (kTransposed ? k_block * kBoxRows : 0);
          const auto load_at = [&]<int kRank>(const int(&corner)[kRank]) {
            if (!boxes.multicast) {
              hopper::tma_load(to + box * kBoxBytes, map, corner, full, evict_first_);
            } else if (box % 2 == cluster.rank()) {
              hopper::tma_multicast(to + box * kBoxBytes, map, corner, full);
            }
          };
          if (!kTransposed && desc().shuffled) {
            load_at({0, k_block * kKBlockWords, 0, row / kShuffledRows});
          } else {
            load_at({byte, row});
          }
        }
      }
      wave::sync();
      stage.advance();
    }
  }

 private:
  __device__ const GemmDesc& desc() const { return params_.desc; }

  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool aligned_;
  const TensorMaps<kKey, kTransposed> maps_;
  const std::byte* const first_map_ = uniform(maps_[0]);
  const std::byte* const second_map_ = uniform(maps_[maps_.count() - 1]);
  const bool evict_first_;
  const int to_second_box_ = uniform(desc().gate == Gate::kNone     ? kBoxRows
                                     : desc().gate == Gate::kHalves ? desc().n
                                                                    : 0);
};

}  // namespace tilemoe::gemm
