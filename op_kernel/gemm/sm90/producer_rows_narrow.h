// The producer warps that gather a narrow tile's few rows of A, and both operands' scales.
//
// What bounds a block here is how many instructions its warps need for a stage. So each of the two
// warps fills one of the stage's two k-blocks, and skips the rows that the tile does not have. The
// epilogue drops the results for those.
#pragma once

#include "op_kernel/gemm/sm90/chain.h"
#include "op_kernel/gemm/sm90/quantised_rows.h"
#include "op_kernel/gemm/sm90/unaligned.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
class NarrowRowProducer {
 public:
  __device__ NarrowRowProducer(const KernelArgs& args, const Tiling& tiling,
                               const Pipeline<kKey>& pipeline)
      : args_(args), params_(tiling.gemm), pipeline_(pipeline) {}

  __device__ void produce(const WorkTile& work, int rows, PipelineState& stage) const {
    // Lane i looks up row i.
    const Route route = route_of_a<kKey>(args_, params_, work.tile, least(lane(), rows - 1));
    const std::byte* row = args_.rows(params_.a.values).at(route.token, route.choice);
    if (kTakesScales && scaled_ && !params_.a.format.scaled())
      return quantise(work, rows, row, stage);
    const View scales = args_.rows(params_.a.scales);
    const bool has_scale = kTakesScales && scaled_ && lane() < rows;
    gather(work, rows, row, has_scale ? scales.at(route.token, route.choice) : nullptr, stage);
  }

 private:
  using Pipe = Pipeline<kKey>;
  static constexpr int kRows = Pipe::kRows;
  static constexpr int kDepth = Pipe::kStageKBlocks;
  static constexpr int kSweep = wave::kSize / kKBlockWords;  // The rows that a warp copies at once.
  static constexpr bool kTakesScales = !kTransposed;
  static_assert(kDepth == kRowProducerWarps);

  // Read anew, so that nothing that is computed from it holds a register for the whole kernel.
  __device__ static int lane() { return static_cast<int>(hopper::fresh_thread() % wave::kSize); }

  // Calls `fill(tile, k_block)` for each of the warp's k-blocks, once its stage is empty, and then
  // `publish(full)`. B's scales are on their way before it waits for the launch that writes A.
  template <class Fill, class Publish>
  __device__ void for_each_k_block(const WorkTile& work, PipelineState& stage, Fill fill,
                                   Publish publish) const {
    bool awaited = false;
    Pipe::for_each_tile(params_, work, [&](const WorkTile& tile) {
      const float* b_scales = kTakesScales ? b_scales_of(tile) : nullptr;
      for (const int first : Stride<int>{0, params_.k_blocks, kDepth}) {
        const int k_block = first + own_;
        pipeline_.empty(stage.index).wait(stage.phase ^ 1);
        if (k_block < params_.k_blocks) {
          if (b_scales != nullptr)
            start_copy(scales(stage.index) + kRows + lane_, b_scales + k_block, true);
          if (!awaited) [[unlikely]]
            await_rows<kKey>(args_, params_, work);
          awaited = true;
          fill(tile, k_block);
        }
        publish(pipeline_.full(stage.index));
        stage.advance();
      }
    });
  }

  // Lane i has those of span i. They are contiguous along k.
  __device__ const float* b_scales_of(const WorkTile& tile) const {
    const Matrix& b = params_.desc.b;
    if (!b.format.scaled_along_row() || lane() >= Pipe::kSpans) return nullptr;
    const int row = scale_row(params_, tile, lane() * Pipe::kSpanRows, kGroupColumns);
    return args_.view(b.scales).at<float>(tile.tile.expert, row);
  }

  __device__ void gather(const WorkTile& work, int rows, const std::byte* row,
                         const std::byte* a_scales, PipelineState& stage) const {
    const auto a_scale_stride = static_cast<uint32_t>(args_.view(params_.a.scales).strides.column);
    const auto copy_scale = [&](uint32_t k_block) {
      const std::byte* from = a_scales + uint64_t{k_block} * a_scale_stride;
      if (a_scales != nullptr)
        start_copy(scales(stage.index) + lane_, reinterpret_cast<const float*>(from), true);
    };
    if (!aligned_) [[unlikely]] {
      const auto fill = [&](const WorkTile& tile, int k_block) {
        copy_scale(k_block);
        copy_by_bytes(tile, k_block, stage.index, 0);
      };
      return for_each_k_block(work, stage, fill, publish_stores);
    }
    const int own_row = static_cast<int>(lane_ / kKBlockWords);
    const int word = static_cast<int>(lane_ % kKBlockWords);
    const Word* from[kRows / kSweep];
    TILEMOE_UNROLL
    for (int i = 0; i < kRows / kSweep; ++i)
      from[i] = reinterpret_cast<const Word*>(wave::shuffle(row, i * kSweep + own_row)) + word;
    const int end = params_.row_bytes / static_cast<int>(sizeof(Word)) - word;
    // The swizzle's period is two sweeps.
    const uint32_t first_to[] = {shared_address(words(0) + swizzled(own_row, word)),
                                 shared_address(words(0) + swizzled(kSweep + own_row, word))};
    const auto fill = [&](const WorkTile& /*tile*/, int k_block) {
      copy_scale(k_block);
      TILEMOE_UNROLL
      for (int i = 0; i < kRows / kSweep; ++i) {
        if (i > 0 && i * kSweep >= rows) break;
        hopper::gather_word(
            first_to[i % 2] + (stage.index * Pipe::kStageRows + i / 2 * 2 * kSweep) * kKBlockBytes,
            hopper::word_at(from[i], k_block * kKBlockWords), k_block * kKBlockWords < end);
      }
    };
    for_each_k_block(work, stage, fill, [](hopper::Barrier full) { full.arrive_after_copies(); });
  }

  __device__ void quantise(const WorkTile& work, int rows, const std::byte* row,
                           PipelineState& stage) const {
    QuantisedRows quantised(params_, row, rows);
    const auto fill = [&](const WorkTile& tile, int k_block) {
      quantised.write(k_block, words(stage.index), scales(stage.index));
      if (!aligned_) [[unlikely]]
        copy_by_bytes(tile, k_block, stage.index, kRows);
    };
    for_each_k_block(work, stage, fill, publish_stores);
  }

  __device__ void copy_by_bytes(const WorkTile& tile, int k_block, int stage, int first) const {
    UnalignedKBlock<kKey, kTransposed>(args_, params_, tile, k_block)
        .copy(words(stage), first, lane(), wave::kSize);
  }

  __device__ static void publish_stores(hopper::Barrier full) {
    hopper::fence_async_proxy();
    full.arrive_after_copies_and_stores();
  }

  // Of the warp's k-block in a stage.
  __device__ Word* words(int stage) const {
    return reinterpret_cast<Word*>(Pipe::row(stage, own_ * Pipe::kKBlockRows));
  }
  __device__ float* scales(int stage) const { return pipeline_.scales(stage, own_); }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const int own_ = uniform(wave::index() % kRowProducerWarps);
  const unsigned lane_ = hopper::fresh_thread() % wave::kSize;
  const bool aligned_ = is_aligned(args_, params_);
  const bool scaled_ = params_.desc.a.scaled();
};

}  // namespace tilemoe::gemm
