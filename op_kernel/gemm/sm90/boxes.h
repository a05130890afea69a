// Plain weights in the pipeline: the weight producer loads them as boxes of a tensor map.
#pragma once

#include "op_kernel/gemm/sm90/cluster.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
class BoxLoader {
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kBoxRows = TensorMaps<kKey, kTransposed>::kBoxRows;
  static constexpr bool kInPairs = config_of(kKey).in_pairs;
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
    int along[kBoxes];  // The byte of a transposed row, or with kInPairs the row of a quad.
    int rows[kBoxes];
    bool multicast;
  };

  __device__ Boxes locate(const WorkTile& work, const Cluster<kKey>& cluster) const {
    const int first = work.tile.expert * maps_.rows_per_expert();
    Boxes boxes{};
    TILEMOE_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      if constexpr (kTransposed) {
        boxes.along[box] = uniform(2 * box_start(params_, work, box));
        boxes.rows[box] = uniform(first);
      } else if constexpr (kInPairs) {
        const bool halves = desc().gate == Gate::kHalves;
        const int row = first + weight_row(params_, work, halves ? box * kBoxRows : 0);
        boxes.along[box] = uniform(halves ? 0 : 2 * box);
        boxes.rows[box] = uniform(row / (8 * maps_.quad_rows()));
      } else {
        boxes.rows[box] = uniform(first + work.column) + box * to_second_box_;
      }
    }
    boxes.multicast = cluster.paired() && aligned_ && uniform(int{work.multicast}) != 0;
    pipeline_.mapped().wait(0);
    return boxes;
  }

  __device__ void load(const Boxes& boxes, Stride<int> stages, Cluster<kKey>& cluster,
                       PipelineState& stage) const {
    for (const int index : stages) {
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      if (boxes.multicast) cluster.meet();
      if (hopper::elected()) fill(boxes, index * kDepth, cluster.rank(), stage.index);
      wave::sync();
      stage.advance();
    }
  }

 private:
  static constexpr int kDepth = Pipeline<kKey>::kStageKBlocks;
  static constexpr int kBoxBytes = kBoxRows * kKBlockBytes;

  // Loads a stage with the k-blocks from `first` on. It branches once, and not for each box.
  __device__ void fill(const Boxes& boxes, int first, int rank, int stage) const {
    const hopper::Barrier full = pipeline_.full(stage);
    const int k_blocks = kDepth == 1 ? 1 : least(params_.k_blocks - first, kDepth);
    full.arrive_expecting(aligned_ ? k_blocks * kBoxes * kBoxBytes : 0);
    if (!aligned_) return;
    const auto load_all = [&](auto corner_of, auto load_box) {
      TILEMOE_UNROLL
      for (int i = 0; i < kDepth * kBoxes; ++i) {
        const int k_block = i / kBoxes;
        const int box = i % kBoxes;
        if (i >= kBoxes && k_block == k_blocks) break;
        const int row = k_block * Pipeline<kKey>::kKBlockRows + kRows + box * kBoxRows;
        load_box(box, stages_ + (stage * Pipeline<kKey>::kStageRows + row) * kKBlockBytes,
                 box == 0 ? first_map_ : second_map_, corner_of(first + k_block, box));
      }
    };
    const auto load_from = [&](auto corner_of) {
      const auto alone = [&](bool evict_first) {
        load_all(corner_of, [&](int /*box*/, std::byte* to, const std::byte* map, auto corner) {
          hopper::tma_load(to, map, corner.at, full, evict_first);
        });
      };
      if (!boxes.multicast) return evict_first_ ? alone(true) : alone(false);
      load_all(corner_of, [&](int box, std::byte* to, const std::byte* map, auto corner) {
        if (box % 2 == rank) hopper::tma_multicast(to, map, corner.at, full);
      });
    };
    if constexpr (kInPairs) {
      return load_from([&](int k_block, int box) {
        return Corner<4>{{k_block * kKBlockBytes, 0, boxes.along[box], boxes.rows[box]}};
      });
    }
    if (!kTransposed && desc().shuffled) [[unlikely]] {
      return load_from([&](int k_block, int box) {
        return Corner<4>{{0, k_block * kKBlockWords, 0, boxes.rows[box] / kShuffledRows}};
      });
    }
    load_from([&](int k_block, int box) {
      return kTransposed ? Corner<2>{{boxes.along[box], boxes.rows[box] + k_block * kBoxRows}}
                         : Corner<2>{{k_block * kKBlockBytes, boxes.rows[box]}};
    });
  }

  template <int kRank>
  struct Corner {
    int at[kRank];
  };

  __device__ const GemmDesc& desc() const { return params_.desc; }

  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool aligned_;
  const TensorMaps<kKey, kTransposed> maps_;
  const std::byte* const first_map_ = uniform(maps_[0]);
  const std::byte* const second_map_ = uniform(maps_[maps_.count() - 1]);
  const bool evict_first_;
  std::byte* const stages_ = Pipeline<kKey>::row(0);
  const int to_second_box_ = uniform(desc().gate == Gate::kNone     ? kBoxRows
                                     : desc().gate == Gate::kHalves ? desc().n
                                                                    : 0);
};

}  // namespace tilemoe::gemm
