// The producer warps that gather a work tile's rows of A, and both operands' scales, by cp.async.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/producer_single_token.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class RowProducer {
 public:
  __device__ RowProducer(const KernelArgs& args, const GemmParams& params,
                         const Pipeline<kKey>& pipeline)
      : args_(args), params_(params), pipeline_(pipeline), aligned_(is_aligned(args, params)) {}

  __device__ void run() {
    PipelineState stage{pipeline_.stages()};
    for (PipelineState slot{kTileSlots};; slot.advance()) {
      pipeline_.posted(slot.index).wait(slot.phase);
      const WorkTile& work = pipeline_.work(slot.index);
      const int rows = uniform(work.tile.rows);
      if (rows == kNoRows) break;
      if (rows > 0) quantises_ ? quantise(work, stage) : copy(work, rows, stage);
      pipeline_.arrive_as_warp(pipeline_.done(slot.index));
    }
    grid::take_turn();
    // A thread must not exit before its cp.async copies have completed.
    commit_copies();
    await_copies(0);
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kSweep = kRowProducerThreads / kKBlockWords;  // The rows copied at once,
  static constexpr int kWarpSweep = wave::kSize / kKBlockWords;      // and a warp's part of them.
  static constexpr int kLookups = ceil_div(kRows, kRowProducerThreads);
  static constexpr bool kCanQuantise = config_of(kKey).quantizes_a;
  static_assert(kSweep == 8, "a thread's words all have one swizzle");

  __device__ static unsigned thread() {
    return static_cast<unsigned>(block::thread()) % kRowProducerThreads;
  }
  __device__ const Matrix& b() const { return params_.desc.b; }
  __device__ const std::byte** sources() const { return block::shared(pipeline_.layout().sources); }

  // A warp looks up the rows that it gathers, so the two warps need no barrier between them.
  __device__ static int row_to_look_up(int i) {
    const unsigned own = i * wave::kSize + thread() % wave::kSize;
    return own / kWarpSweep * kSweep + thread() / wave::kSize * kWarpSweep + own % kWarpSweep;
  }

  // Finds the tile's rows and scales in global memory. It reads only the schedule.
  __device__ void locate(const WorkTile& work) {
    Route routes[kLookups];
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i)
      routes[i] = args_.route(work.tile, least(row_to_look_up(i), work.tile.rows - 1));
    const View values = args_.rows(params_.a.values);
    const View scales = args_.rows(params_.a.scales);
    wave::sync();
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      const int row = row_to_look_up(i);
      if (row < kRows) sources()[row] = values.at(routes[i].token, routes[i].choice);
      const bool scaled = scaled_ && row < work.tile.rows;
      a_scales_[i] = scaled ? scales.at(routes[i].token, routes[i].choice) : nullptr;
    }
    if (b().format.scaled_along_row() && thread() < Pipeline<kKey>::kSpans) {
      const int row = weight_row(params_, work, thread() * Pipeline<kKey>::kSpanRows);
      const View blocks = args_.view(b().scales);
      b_scales_ = blocks.at<float>(work.tile.expert, row / kGroupColumns);
    }
    wave::sync();
  }

  // The previous launch writes A, so this and quantise() make the PDL wait before they read it.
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
      if (k_block % row.kKBlocks == 0) row.load(k_block);
      pipeline_.empty(stage.index).wait(stage.phase ^ 1);
      row.store(pipeline_, k_block, stage.index);
      if (aligned_) {
        pipeline_.full(stage.index).arrive();
      } else {
        copy_by_bytes(k_block, stage.index, work, kRows);
      }
      stage.advance();
    }
  }

  // B's block scales are contiguous along k.
  __device__ void copy_scales(int k_block, int stage) {
    const auto copy = [&](int to, const void* from) {
      start_copy(pipeline_.scales(stage) + to, static_cast<const float*>(from), true);
    };
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      if (a_scales_[i] != nullptr)
        copy(row_to_look_up(i), a_scales_[i] + k_block * a_scale_stride_);
    }
    if (b_scales_ != nullptr) copy(kRows + thread(), b_scales_ + k_block);
  }

  // The stage's rows past the tile's last keep whatever they held. The epilogue drops their
  // accumulators.
  __device__ void gather(int k_block, int stage, int rows) const {
    constexpr int kAtOnce = least(kRows / kSweep, 8);  // As a producer's registers allow.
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
        start_copy(to + i * kSweep * kKBlockWords, reinterpret_cast<const Word*>(from[i]), inside);
      }
    }
    pipeline_.full(stage).arrive_after_copies();
  }

  // For unaligned operands: the stage's rows from `start` on, B's too, since TMA cannot load them.
  __device__ void copy_by_bytes(int k_block, int stage, const WorkTile& work, int start) const {
    const unsigned word = thread() % kKBlockWords;
    const int offset = k_block * kKBlockBytes + word * sizeof(Word);
    const int first = start + static_cast<int>(thread() / kKBlockWords);
    for (const int row : Stride<int>{first, kRows + Pipeline<kKey>::kBRows, kSweep}) {
      const std::byte* from =
          row < kRows
              ? sources()[row]
              : args_.view(b().values).at(work.tile.expert, weight_row(params_, work, row - kRows));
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
  const bool scaled_ = uniform(params_.desc.a.scale_block.rows) != 0;
  const bool quantises_ = kCanQuantise && scaled_ && !params_.a.format.scaled();
  const int k_blocks_ = uniform(params_.k_blocks);
  const int row_bytes_ = uniform(params_.row_bytes);
  const int64_t a_scale_stride_ = uniform(args_.view(params_.a.scales).strides.column);

  // The scales that this thread copies for the current work tile, at its first k-block.
  const std::byte* a_scales_[kLookups] = {};
  const float* b_scales_ = nullptr;
};

}  // namespace tilemoe::gemm
