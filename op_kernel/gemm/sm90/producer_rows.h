// The waves of a Hopper block that gather its items' rows and scales.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/producer_single_token.h"

namespace tilemoe::experts {

template <int32_t kKey>
class Gatherer {
 public:
  __device__ Gatherer(const Job& job, const Product& product, const Pipe<kKey>& pipe)
      : job_(job), product_(product), pipe_(pipe), aligned_(is_aligned(job, product)) {}

  __device__ void run() {
    Turn stage{pipe_.stages()};
    for (Turn set{Pipe<kKey>::kSets};; set.advance()) {
      pipe_.posted(set.place).wait(set.parity);
      const Item& item = pipe_.item(set.place);
      const int rows = agreed(item.tile.rows);
      if (rows == kNoRows) break;
      if (rows > 0) quantises_ ? quantise(item, stage) : copy(item, rows, stage);
      Pipe<kKey>::leave(pipe_.done(set.place));
    }
    grid::take_turn();
    // A thread must outlive its copies.
    commit_copies();
    await_copies(0);
  }

 private:
  static constexpr int kRows = Pipe<kKey>::kRows;
  static constexpr int kSweep = kGatherers / kStepWords;       // The rows that are copied at once,
  static constexpr int kWaveSweep = wave::kSize / kStepWords;  // and a wave's part of them.
  static constexpr int kLookups = ceil_div(kRows, kGatherers);
  static_assert(kSweep == 8, "a thread's words all have one swizzle");

  __device__ static unsigned thread() {
    return static_cast<unsigned>(block::thread()) % kGatherers;
  }
  __device__ const Layer& layer() const { return product_.layer; }
  __device__ const std::byte** sources() const { return block::shared(pipe_.staging().sources); }

  // A wave looks up the rows that it gathers, so the waves need no barrier between them.
  __device__ static int row_to_look_up(int i) {
    const unsigned own = i * wave::kSize + thread() % wave::kSize;
    return own / kWaveSweep * kSweep + thread() / wave::kSize * kWaveSweep + own % kWaveSweep;
  }

  __device__ void locate(const Item& item) {
    Route routes[kLookups];
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i)
      routes[i] = job_.route(item.tile, least(row_to_look_up(i), item.tile.rows - 1));
    const View values = job_.rows(product_.in.values);
    const View scales = job_.rows(product_.in.scales);
    wave::sync();
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      const int row = row_to_look_up(i);
      if (row < kRows) sources()[row] = values.at(routes[i].token, routes[i].choice);
      const bool scaled = scaled_ && row < item.tile.rows;
      row_scales_[i] = scaled ? scales.at(routes[i].token, routes[i].choice) : nullptr;
    }
    if (layer().block_scales && thread() < Pipe<kKey>::kSpans) {
      const int row = weight_row(product_, item, thread() * Pipe<kKey>::kScaleSpan);
      const View blocks = job_.view(layer().scales);
      block_scale_ = blocks.at<float>(item.tile.expert, row / kGroupColumns);
    }
    wave::sync();
  }

  __device__ void copy(const Item& item, int rows, Turn& stage) {
    locate(item);
    grid::take_turn();
    for (const int step : one_by_one(steps_)) {
      pipe_.empty(stage.place).wait(stage.parity ^ 1);
      if (scaled_) copy_scales(step, stage.place);
      if (aligned_) {
        gather(step, stage.place, rows);
      } else {
        copy_by_bytes(step, stage.place, item, 0);
      }
      stage.advance();
    }
  }

  __device__ void quantise(const Item& item, Turn& stage) const {
    LoneRow<kKey> row(job_, product_, item);
    grid::take_turn();
    for (const int step : one_by_one(steps_)) {
      if (step % row.kSteps == 0) row.take(step);
      pipe_.empty(stage.place).wait(stage.parity ^ 1);
      row.lay(pipe_, step, stage.place);
      if (aligned_) {
        pipe_.full(stage.place).arrive();
      } else {
        copy_by_bytes(step, stage.place, item, kRows);
      }
      stage.advance();
    }
  }

  // A row of block scales is contiguous.
  __device__ void copy_scales(int step, int stage) {
    const auto copy = [&](int to, const void* from) {
      Copier<float, 1>().start(0, pipe_.scales(stage) + to, static_cast<const float*>(from), true);
    };
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      if (row_scales_[i] != nullptr) copy(row_to_look_up(i), row_scales_[i] + step * scale_stride_);
    }
    if (block_scale_ != nullptr) copy(kRows + thread(), block_scale_ + step);
  }

  // Rows past the tile's last may hold anything. Nothing is kept of their sums.
  __device__ void gather(int step, int stage, int rows) const {
    constexpr int kAtOnce = least(kRows / kSweep, 8);  // As registers allow.
    const unsigned word = thread() % kStepWords;
    const int offset = step * kStepBytes + word * sizeof(Word);
    const bool inside = offset < row_bytes_;
    for (const int base : Stride<int>{0, rows, kAtOnce * kSweep}) {
      const int first = base + thread() / kStepWords;
      const std::byte* from[kAtOnce];
      TILEMOE_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        from[i] = sources()[first + i * kSweep] + (inside ? offset : 0);
      Word* to = words(stage) + swizzled(first, word);
      TILEMOE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kSweep >= rows) continue;
        Copier<Word, 1>().start(0, to + i * kSweep * kStepWords,
                                reinterpret_cast<const Word*>(from[i]), inside);
      }
    }
    pipe_.full(stage).arrive_after_copies();
  }

  // The stage's rows from `start` on. They include the weights, which the copy engine cannot fetch.
  __device__ void copy_by_bytes(int step, int stage, const Item& item, int start) const {
    const unsigned word = thread() % kStepWords;
    const int offset = step * kStepBytes + word * sizeof(Word);
    const int first = start + static_cast<int>(thread() / kStepWords);
    for (const int row : Stride<int>{first, kRows + Pipe<kKey>::kChannels, kSweep}) {
      const std::byte* from =
          row < kRows ? sources()[row]
                      : job_.view(layer().weights)
                            .at(item.tile.expert, weight_row(product_, item, row - kRows));
      words(stage)[swizzled(row, word)] = read_bytes(from + offset, row_bytes_ - offset);
    }
    commit_copies();
    await_copies(0);
    hopper::fence_products();
    pipe_.full(stage).arrive();
  }

  __device__ static Word* words(int stage) {
    return reinterpret_cast<Word*>(Pipe<kKey>::row(stage));
  }

  const Job job_;
  const Product& product_;
  const Pipe<kKey>& pipe_;
  const bool aligned_;
  const bool scaled_ = agreed(layer().weights.itemsize) == 1;
  const bool quantises_ = kKey == kHopperNarrow && scaled_ && product_.in.values.itemsize > 1;
  const int steps_ = agreed(product_.steps);
  const int row_bytes_ = agreed(layer().row_bytes());
  const int64_t scale_stride_ = agreed(job_.view(product_.in.scales).strides.column);

  // Of the item.
  const std::byte* row_scales_[kLookups] = {};
  const float* block_scale_ = nullptr;
};

}  // namespace tilemoe::experts
