// The waves of a Hopper block that gather its items' rows and scales.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/producer_single_token.h"

namespace tilemoe::experts {

template <int32_t kKey>
class RowProducer {
 public:
  __device__ RowProducer(const KernelArgs& args, const GemmParams& params,
                         const Pipeline<kKey>& pipeline)
      : args_(args), params_(params), pipeline_(pipeline), aligned_(is_aligned(args, params)) {}

  __device__ void run() {
    PipelineState stage{pipeline_.stages()};
    for (PipelineState set{Pipeline<kKey>::kSets};; set.advance()) {
      pipeline_.posted(set.index).wait(set.phase);
      const WorkTile& work = pipeline_.work(set.index);
      const int rows = uniform(work.tile.rows);
      if (rows == kNoRows) break;
      if (rows > 0) quantises_ ? quantise(work, stage) : copy(work, rows, stage);
      Pipeline<kKey>::leave(pipeline_.done(set.index));
    }
    grid::take_turn();
    // A thread must outlive its copies.
    commit_copies();
    await_copies(0);
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kSweep =
      kRowProducerThreads / kKBlockWords;  // The rows that are copied at once,
  static constexpr int kWaveSweep = wave::kSize / kKBlockWords;  // and a wave's part of them.
  static constexpr int kLookups = ceil_div(kRows, kRowProducerThreads);
  static_assert(kSweep == 8, "a thread's words all have one swizzle");

  __device__ static unsigned thread() {
    return static_cast<unsigned>(block::thread()) % kRowProducerThreads;
  }
  __device__ const GemmDesc& desc() const { return params_.desc; }
  __device__ const std::byte** sources() const { return block::shared(pipeline_.layout().sources); }

  // A wave looks up the rows that it gathers, so the waves need no barrier between them.
  __device__ static int row_to_look_up(int i) {
    const unsigned own = i * wave::kSize + thread() % wave::kSize;
    return own / kWaveSweep * kSweep + thread() / wave::kSize * kWaveSweep + own % kWaveSweep;
  }

  __device__ void locate(const WorkTile& work) {
    Route routes[kLookups];
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i)
      routes[i] = args_.route(work.tile, least(row_to_look_up(i), work.tile.rows - 1));
    const View values = args_.rows(params_.in.values);
    const View scales = args_.rows(params_.in.scales);
    wave::sync();
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      const int row = row_to_look_up(i);
      if (row < kRows) sources()[row] = values.at(routes[i].token, routes[i].choice);
      const bool scaled = scaled_ && row < work.tile.rows;
      row_scales_[i] = scaled ? scales.at(routes[i].token, routes[i].choice) : nullptr;
    }
    if (desc().block_scales && thread() < Pipeline<kKey>::kSpans) {
      const int row = weight_row(params_, work, thread() * Pipeline<kKey>::kScaleSpan);
      const View blocks = args_.view(desc().scales);
      block_scale_ = blocks.at<float>(work.tile.expert, row / kGroupColumns);
    }
    wave::sync();
  }

  __device__ void copy(const WorkTile& work, int rows, PipelineState& stage) {
    locate(work);
    grid::take_turn();
    for (const int k_block : one_by_one(k_blocks_)) {
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      if (scaled_) copy_scales(k_block, stage.index);
      if (aligned_) {
        gather(k_block, stage.index, rows);
      } else {
        copy_by_bytes(k_block, stage.index, work, 0);
      }
      stage.advance();
    }
  }

  __device__ void quantise(const WorkTile& work, PipelineState& stage) const {
    SingleTokenRow<kKey> row(args_, params_, work);
    grid::take_turn();
    for (const int k_block : one_by_one(k_blocks_)) {
      if (k_block % row.kKBlocks == 0) row.take(k_block);
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      row.lay(pipeline_, k_block, stage.index);
      if (aligned_) {
        pipeline_.full(stage.index).arrive();
      } else {
        copy_by_bytes(k_block, stage.index, work, kRows);
      }
      stage.advance();
    }
  }

  // A row of block scales is contiguous.
  __device__ void copy_scales(int k_block, int stage) {
    const auto copy = [&](int to, const void* from) {
      Copier<float, 1>().start(0, pipeline_.scales(stage) + to, static_cast<const float*>(from),
                               true);
    };
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      if (row_scales_[i] != nullptr)
        copy(row_to_look_up(i), row_scales_[i] + k_block * scale_stride_);
    }
    if (block_scale_ != nullptr) copy(kRows + thread(), block_scale_ + k_block);
  }

  // Rows past the tile's last may hold anything. Nothing is kept of their sums.
  __device__ void gather(int k_block, int stage, int rows) const {
    constexpr int kAtOnce = least(kRows / kSweep, 8);  // As registers allow.
    const unsigned word = thread() % kKBlockWords;
    const int offset = k_block * kKBlockBytes + word * sizeof(Word);
    const bool inside = offset < row_bytes_;
    for (const int base : Stride<int>{0, rows, kAtOnce * kSweep}) {
      const int first = base + thread() / kKBlockWords;
      const std::byte* from[kAtOnce];
      TILEMOE_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        from[i] = sources()[first + i * kSweep] + (inside ? offset : 0);
      Word* to = words(stage) + swizzled(first, word);
      TILEMOE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kSweep >= rows) continue;
        Copier<Word, 1>().start(0, to + i * kSweep * kKBlockWords,
                                reinterpret_cast<const Word*>(from[i]), inside);
      }
    }
    pipeline_.full(stage).arrive_after_copies();
  }

  // The stage's rows from `start` on. They include the weights, which the copy engine cannot fetch.
  __device__ void copy_by_bytes(int k_block, int stage, const WorkTile& work, int start) const {
    const unsigned word = thread() % kKBlockWords;
    const int offset = k_block * kKBlockBytes + word * sizeof(Word);
    const int first = start + static_cast<int>(thread() / kKBlockWords);
    for (const int row : Stride<int>{first, kRows + Pipeline<kKey>::kBRows, kSweep}) {
      const std::byte* from =
          row < kRows ? sources()[row]
                      : args_.view(desc().weights)
                            .at(work.tile.expert, weight_row(params_, work, row - kRows));
      words(stage)[swizzled(row, word)] = read_bytes(from + offset, row_bytes_ - offset);
    }
    commit_copies();
    await_copies(0);
    hopper::fence_async_proxy();
    pipeline_.full(stage).arrive();
  }

  __device__ static Word* words(int stage) {
    return reinterpret_cast<Word*>(Pipeline<kKey>::row(stage));
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool aligned_;
  const bool scaled_ = uniform(desc().weights.itemsize) == 1;
  const bool quantises_ = kKey == kHopperNarrow && scaled_ && params_.in.values.itemsize > 1;
  const int k_blocks_ = uniform(params_.k_blocks);
  const int row_bytes_ = uniform(desc().row_bytes());
  const int64_t scale_stride_ = uniform(args_.view(params_.in.scales).strides.column);

  // Of the item.
  const std::byte* row_scales_[kLookups] = {};
  const float* block_scale_ = nullptr;
};

}  // namespace tilemoe::experts
