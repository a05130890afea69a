// The ring of stages in shared memory through which a block's operands pass.
//
// A stage holds one step of each of the tile's rows, and then of its channels. Copies run as many
// steps ahead as the platform's Copier and the ring's size allow. One barrier a step tells both
// that every thread's share of this step has arrived and that every wave has left the last step's
// stage, which the next copies then refill. With a single stage they wait in registers, for a
// second barrier.
#pragma once

#include "op_kernel/gemm/scheduler.h"
#include "op_kernel/gemm/stage.h"
#include "op_kernel/platform/matrix.h"

namespace tilemoe::experts {

struct Step {
  const Word* words;    // By swizzled(row, word). Channels follow the rows.
  const float* scales;  // Of each row, and then with block scales of each 16 channels.
};

template <int32_t kKey>
class Ring {
 public:
  // Every thread then needs a barrier before fill().
  __device__ Ring(const Job& job, const Product& product, const Staging& staging, const Item& item)
      : staging_(staging),
        first_step_(first_step(product, item.slice)),
        steps_(first_step(product, item.slice + 1) - first_step_),
        row_bytes_(product.layer.row_bytes() - first_step_ * kStepBytes),
        spread_(product.layer.shuffled ? kShuffledRows : 1),
        rows_(item.tile.rows),
        end_(kRows + (product.layer.gate == Gate::kNone ? product.layer.columns - item.column
                                                        : kChannels)) {
    const Layer& layer = product.layer;
    const View in = job.rows(product.in.values);
    const View weights = job.view(layer.weights);
    const std::byte** sources = block::shared(staging.sources);
    aligned_ = (in.alignment() | weights.alignment() | row_bytes_) % sizeof(Word) == 0;

    // Rows and channels past the last get an address too, so that copying needs no branch.
    const int thread = block::thread();
    const int skipped = first_step_ * kStepBytes;
    if (thread < kRows) {
      const Route route = job.route(item.tile, least(thread, rows_ - 1));
      sources[thread] = in.at(route.token, route.choice) + skipped;
      if (const View scales = job.rows(product.in.scales); scales && kKey != kWide)
        scale_ = {scales.at(route.token, route.choice), scales.strides.column};
    }
    if (thread < kChannels) {
      const int row = weight_row(product, item, thread);
      sources[kRows + thread] =
          weights_at(weights, layer, item.tile.expert, row) + skipped * spread_;
    }
    if (kKey != kWide && layer.block_scales && thread >= kRows && thread < kScales) {
      const View scales = job.view(layer.scales);
      const int row = weight_row(product, item, (thread - kRows) * 16);
      scale_ = {scales.at(item.tile.expert, row / kGroupColumns), scales.strides.column};
    }
    scale_.next += first_step_ * scale_.stride;
  }

  __device__ void fill() {
    for (const int step : one_by_one(ahead())) start_copies(step, step);
  }

  // All threads call `use(Step)` for each step in order.
  template <class Use>
  __device__ void run(Use use) {
    // Waves i and i + 4 share a matrix unit. One starts its copies while the other multiplies.
    const bool copies_later = kThreads > 4 * wave::kSize && stages() > 2 && wave::index() >= 4;
    int previous = stages() - 1;
    for (const int step : one_by_one(steps_)) {
      const int stage = previous + 1 == stages() ? 0 : previous + 1;
      finish_copies(step, stage);
      block::sync();
      if (!copies_later) start_copies(step + ahead(), previous);
      use(Step{words(stage), scales(stage)});
      if (copies_later) start_copies(step + ahead(), previous);
      if (stages() == 1) block::sync();
      previous = stage;
    }
    if (stages() > 1) block::sync();
  }

  // The same for 16 bits and several stages, in slices of a step. `load(words, first_word)` returns
  // a slice's operands, one slice before `use` takes them. So the matrix units have work across the
  // barrier, and copies start a few at a time between products.
  template <class Load, class Use>
  __device__ void run_in_slices(Load load, Use use) {
    constexpr int kSlices = kStepWords / matrix::kWords;
    constexpr int kShare = kSweeps / (kSlices - 1);  // The last slice starts no copies.
    static_assert(kShare * (kSlices - 1) * kSweep == kRows + kChannels);
    const std::byte* sources[kSweeps];
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) sources[i] = source(row(i), 0);

    int previous = stages() - 1;
    int stage = 0;
    finish_copies(0, stage);
    block::sync();
    auto next = load(words(stage), 0);
    for (const int step : one_by_one(steps_)) {
      TILEMOE_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          commit_copies();
          previous = stage;
          stage = stage + 1 == stages() ? 0 : stage + 1;
          finish_copies(step + 1, stage);
          block::sync();
        }
        const auto operands = next;
        next = load(words(stage), (slice + 1) % kSlices * matrix::kWords);
        use(operands);
        for_each_word(step + ahead(), previous, [&](int i, Word* to, bool wanted) {
          if (i / kShare != slice || !aligned_) return;
          const unsigned bytes = offset(step + ahead()) < row_bytes_ ? offset(step + ahead()) : 0;
          const std::byte* from = sources[i] + bytes * spread(row(i));
          word_copier_.start(i, to, reinterpret_cast<const Word*>(from), wanted);
        });
      }
    }
    await_copies(0);  // Past the last step they wrote zeros, which saves a branch.
    block::sync();
  }

 private:
  static constexpr int kRows = shape_of(kKey).rows;
  static constexpr int kChannels = shape_of(kKey).channels;
  static constexpr int kScales = shape_of(kKey).stage_scales();
  static constexpr int kThreads = shape_of(kKey).waves() * wave::kSize;
  static constexpr int kSweep = kThreads / kStepWords;  // The rows that all threads copy at once.
  static constexpr int kSweeps = ceil_div(kRows + kChannels, kSweep);
  static_assert(kChannels <= kThreads && kScales <= kThreads);

  __device__ static int first_step(const Product& product, int slice) {
    return slice * product.steps >> product.layer.slice_bits;
  }

  __device__ static Word* words(int stage) {
    return static_cast<Word*>(block::shared_base()) + stage * (kRows + kChannels) * kStepWords;
  }

  __device__ float* scales(int stage) const {
    return block::shared(staging_.scales) + stage * kScales;
  }

  __device__ int stages() const { return wave::kSize == 64 ? 1 : staging_.stages; }
  __device__ bool copies_scale() const { return kKey != kWide && scale_.next != nullptr; }
  __device__ int ahead() const { return greatest(stages() - 1, 1); }

  // A thread copies the same word of one row in each sweep.
  __device__ static unsigned word() { return static_cast<unsigned>(block::thread()) % kStepWords; }
  __device__ static int offset(int step) { return step * kStepBytes + word() * sizeof(Word); }
  __device__ static int row(int sweep) {
    return sweep * kSweep + static_cast<unsigned>(block::thread()) / kStepWords % kSweep;
  }

  __device__ unsigned spread(int row) const { return row < kRows ? 1 : spread_; }

  __device__ const std::byte* source(int row, unsigned offset) const {
    return block::shared(staging_.sources)[row] + offset * spread(row);
  }

  // Calls `copy(sweep, to, wanted)` for each of the thread's words of a step.
  template <class Copy>
  __device__ void for_each_word(int step, int stage, Copy copy) const {
    Word* to = words(stage) + swizzled(row(0), word());
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) {
      const bool wanted = offset(step) < row_bytes_ && row(i) < (row(i) < kRows ? rows_ : end_);
      if (row(i) < kRows + kChannels) copy(i, to + i * kSweep * kStepWords, wanted);
    }
  }

  __device__ void start_copies(int step, int stage) {
    if (aligned_ && step < steps_) {
      const Word* from[kSweeps];
      TILEMOE_UNROLL
      for (int i = 0; i < kSweeps; ++i) {
        from[i] = reinterpret_cast<const Word*>(source(
            least(row(i), kRows + kChannels - 1), offset(step) < row_bytes_ ? offset(step) : 0));
      }
      for_each_word(step, stage, [&](int i, Word* to, bool wanted) {
        word_copier_.start(i, to, from[i], wanted);
      });
    }
    if (copies_scale() && step < steps_) {
      scale_copier_.start(0, scales(stage) + block::thread(),
                          reinterpret_cast<const float*>(scale_.next), true);
      scale_.next += scale_.stride;
    }
    commit_copies();
  }

  __device__ void finish_copies(int step, int stage) {
    await_copies(ahead() - 1);
    if (copies_scale()) scale_copier_.finish(0, scales(stage) + block::thread(), true);
    if (aligned_) {
      for_each_word(step, stage,
                    [&](int i, Word* to, bool wanted) { word_copier_.finish(i, to, wanted); });
      return;
    }
    for (const int mine : Stride<int>{row(0), kRows + kChannels, block::threads() / kStepWords}) {
      words(stage)[swizzled(mine, word())] =
          read_bytes(source(mine, offset(step)), row_bytes_ - offset(step));
    }
  }

  // The scales that this thread copies, one a step.
  struct Cursor {
    const std::byte* next = nullptr;
    int64_t stride = 0;
  };

  const Staging& staging_;
  const int first_step_;  // Of the item's slice of the depth.
  const int steps_;
  const int row_bytes_;    // From there to the row's end.
  const unsigned spread_;  // Between the words of a channel.
  const int rows_;
  const int end_;  // Of the channels. Were the last repeated, all cores would queue for it.
  bool aligned_;
  Cursor scale_;
  Copier<Word, kSweeps> word_copier_;
  Copier<float, 1> scale_copier_;
};

}  // namespace tilemoe::experts
