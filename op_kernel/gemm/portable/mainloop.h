// The portable GEMM's mainloop: a multistage pipeline in shared memory, which all threads fill.
//
// A stage holds one k-block of each of the tile's rows of A, and then of its B rows. With
// asynchronous copies (cp.async) the loads run stages - 1 k-blocks ahead. One barrier a k-block
// then tells both that every thread's part of this stage has arrived, and that every wave has left
// the previous stage, which the next copies refill. Without them there is one stage, and the next
// k-block waits in registers for a second barrier.
#pragma once

#include "op_kernel/gemm/scheduler.h"
#include "op_kernel/gemm/stage.h"
#include "op_kernel/platform/matrix.h"

namespace tilemoe::gemm {

// A full stage.
struct KBlock {
  const Word* words;    // By swizzled(row, word). The B rows follow A's.
  const float* scales;  // Of each row of A, and then B's block scale for each kBRowsPerScale rows.
};

template <int32_t kKey>
class Mainloop {
 public:
  static constexpr bool kTakesScales = config_of(kKey).scaled_stage != kNoStage;

  // Finds the rows of a work tile in global memory. A barrier must come before prologue().
  __device__ Mainloop(const KernelArgs& args, const GemmParams& params, const SharedLayout& layout,
                      const WorkTile& work)
      : layout_(layout),
        first_k_block_(first_k_block(params, work.split)),
        k_blocks_(first_k_block(params, work.split + 1) - first_k_block_),
        row_bytes_(params.row_bytes - first_k_block_ * kKBlockBytes),
        b_spread_(params.desc.shuffled ? kShuffledRows : 1),
        a_end_(work.tile.rows),
        b_end_(kRows + (params.desc.gate == Gate::kNone ? params.desc.n - work.column : kBRows)) {
    const GemmDesc& desc = params.desc;
    const View a = args.rows(params.a.values);
    const View b = args.view(desc.b.values);
    const std::byte** sources = block::shared(layout.sources);
    aligned_ = (a.alignment() | b.alignment() | row_bytes_) % sizeof(Word) == 0;

    // Rows past the last get an address too, so that copying needs no branch.
    const int thread = block::thread();
    const int skipped = first_k_block_ * kKBlockBytes;
    if (thread < kRows) {
      const Route route = args.route(work.tile, least(thread, a_end_ - 1));
      sources[thread] = a.at(route.token, route.choice) + skipped;
      if (const View scales = args.rows(params.a.scales); scales && kTakesScales)
        scale_ = {scales.at(route.token, route.choice), scales.strides.column};
    }
    if (thread < kBRows) {
      const int row = weight_row(params, work, thread);
      sources[kRows + thread] = weights_at(b, desc, work.tile.expert, row) + skipped * b_spread_;
    }
    if (kTakesScales && desc.b.format.scaled_along_row() && thread >= kRows && thread < kScales) {
      const View scales = args.view(desc.b.scales);
      const int row = weight_row(params, work, (thread - kRows) * kBRowsPerScale);
      scale_ = {scales.at(work.tile.expert, row / kGroupColumns), scales.strides.column};
    }
    scale_.next += first_k_block_ * scale_.stride;
  }

  // Starts the copies of the first k-blocks.
  __device__ void prologue() {
    for (const int k_block : one_by_one(ahead())) start_copies(k_block, k_block);
  }

  // All threads call `use(KBlock)` for each k-block in order.
  template <class Use>
  __device__ void run(Use use) {
    // Waves i and i + 4 share a tensor core. One issues its copies while the other issues MMAs.
    const bool copies_later = kThreads > 4 * wave::kSize && stages() > 2 && wave::index() >= 4;
    int previous = stages() - 1;
    for (const int k_block : one_by_one(k_blocks_)) {
      const int stage = previous + 1 == stages() ? 0 : previous + 1;
      finish_copies(k_block, stage);
      block::sync();
      if (!copies_later) start_copies(k_block + ahead(), previous);
      use(KBlock{words(stage), scales(stage)});
      if (copies_later) start_copies(k_block + ahead(), previous);
      if (stages() == 1) block::sync();
      previous = stage;
    }
    if (stages() > 1) block::sync();
  }

  // The same with the fragments double-buffered in registers, for unscaled operands and
  // asynchronous copies. A step is the k of one MMA: `load(words, first_word)` returns its
  // fragments one step before `use` takes them. So the tensor cores have work across the barrier,
  // and copies are issued a few at a time between MMAs.
  template <class Load, class Use>
  __device__ void run_double_buffered(Load load, Use use) {
    constexpr int kSteps = kKBlockWords / matrix::kWords;
    constexpr int kSweepsPerStep = kSweeps / (kSteps - 1);  // The last step issues no copies.
    static_assert(kSweepsPerStep * (kSteps - 1) * kSweep == kRows + kBRows);
    const std::byte* sources[kSweeps];
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) sources[i] = source(row(i), 0);

    int previous = stages() - 1;
    int stage = 0;
    finish_copies(0, stage);
    block::sync();
    auto next = load(words(stage), 0);
    for (const int k_block : one_by_one(k_blocks_)) {
      TILEMOE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          commit_copies();
          previous = stage;
          stage = stage + 1 == stages() ? 0 : stage + 1;
          finish_copies(k_block + 1, stage);
          block::sync();
        }
        const auto fragments = next;
        next = load(words(stage), (step + 1) % kSteps * matrix::kWords);
        use(fragments);
        for_each_word(k_block + ahead(), previous, [&](int i, Word* to, bool wanted) {
          if (i / kSweepsPerStep != step || !aligned_) return;
          const unsigned bytes =
              offset(k_block + ahead()) < row_bytes_ ? offset(k_block + ahead()) : 0;
          const std::byte* from = sources[i] + bytes * spread(row(i));
          word_copier_.start(i, to, reinterpret_cast<const Word*>(from), wanted);
        });
      }
    }
    await_copies(0);  // Copies past the last k-block write zeros, which saves a branch.
    block::sync();
  }

 private:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kBRows = config_of(kKey).tile.b_rows;
  static constexpr int kScales = config_of(kKey).stage_scales();
  static constexpr int kThreads = config_of(kKey).waves() * wave::kSize;
  static constexpr int kSweep = kThreads / kKBlockWords;  // The rows that all threads copy at once.
  static constexpr int kSweeps = ceil_div(kRows + kBRows, kSweep);
  static_assert(kBRows <= kThreads && kScales <= kThreads);

  __device__ static int first_k_block(const GemmParams& params, int split) {
    return split * params.k_blocks >> params.desc.split_bits;
  }

  __device__ static Word* words(int stage) {
    return static_cast<Word*>(block::shared_base()) + stage * (kRows + kBRows) * kKBlockWords;
  }

  __device__ float* scales(int stage) const {
    return block::shared(layout_.scales) + stage * kScales;
  }

  __device__ int stages() const { return kAbilities.async_copies ? layout_.stages : 1; }
  __device__ bool copies_scale() const { return kTakesScales && scale_.next != nullptr; }
  __device__ int ahead() const { return greatest(stages() - 1, 1); }

  // A thread copies the same word of one row in each sweep.
  __device__ static unsigned word() {
    return static_cast<unsigned>(block::thread()) % kKBlockWords;
  }
  __device__ static int offset(int k_block) {
    return k_block * kKBlockBytes + word() * sizeof(Word);
  }
  __device__ static int row(int sweep) {
    return sweep * kSweep + static_cast<unsigned>(block::thread()) / kKBlockWords % kSweep;
  }

  __device__ unsigned spread(int row) const { return row < kRows ? 1 : b_spread_; }

  __device__ const std::byte* source(int row, unsigned offset) const {
    return block::shared(layout_.sources)[row] + offset * spread(row);
  }

  // Calls `copy(sweep, to, wanted)` for each of the thread's words of a k-block. One that is not
  // wanted lies outside the operands, and becomes zeros.
  template <class Copy>
  __device__ void for_each_word(int k_block, int stage, Copy copy) const {
    Word* to = words(stage) + swizzled(row(0), word());
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) {
      const bool wanted =
          offset(k_block) < row_bytes_ && row(i) < (row(i) < kRows ? a_end_ : b_end_);
      if (row(i) < kRows + kBRows) copy(i, to + i * kSweep * kKBlockWords, wanted);
    }
  }

  __device__ void start_copies(int k_block, int stage) {
    if (aligned_ && k_block < k_blocks_) {
      const Word* from[kSweeps];
      TILEMOE_UNROLL
      for (int i = 0; i < kSweeps; ++i) {
        from[i] = reinterpret_cast<const Word*>(source(
            least(row(i), kRows + kBRows - 1), offset(k_block) < row_bytes_ ? offset(k_block) : 0));
      }
      for_each_word(k_block, stage, [&](int i, Word* to, bool wanted) {
        word_copier_.start(i, to, from[i], wanted);
      });
    }
    if (copies_scale() && k_block < k_blocks_) {
      scale_copier_.start(0, scales(stage) + block::thread(),
                          reinterpret_cast<const float*>(scale_.next), true);
      scale_.next += scale_.stride;
    }
    commit_copies();
  }

  // Unaligned operands are read only here, a byte at a time.
  __device__ void finish_copies(int k_block, int stage) {
    await_copies(ahead() - 1);
    if (copies_scale()) scale_copier_.finish(0, scales(stage) + block::thread(), true);
    if (aligned_) {
      for_each_word(k_block, stage,
                    [&](int i, Word* to, bool wanted) { word_copier_.finish(i, to, wanted); });
      return;
    }
    for (const int mine : Stride<int>{row(0), kRows + kBRows, block::threads() / kKBlockWords}) {
      words(stage)[swizzled(mine, word())] =
          read_bytes(source(mine, offset(k_block)), row_bytes_ - offset(k_block));
    }
  }

  // The scales that this thread copies, one a k-block.
  struct ScaleCursor {
    const std::byte* next = nullptr;
    int64_t stride = 0;
  };

  const SharedLayout& layout_;
  const int first_k_block_;  // Of the work tile's split.
  const int k_blocks_;
  const int row_bytes_;      // From that k-block to the row's end.
  const unsigned b_spread_;  // Between the words of a B row in global memory, in words.

  // The stage's first unused row of A, and of B. Unused rows are zero-filled and not loaded: were
  // B's last row repeated, all cores would queue for it in L2.
  const int a_end_;
  const int b_end_;

  bool aligned_;
  ScaleCursor scale_;
  Copier<Word, kSweeps> word_copier_;
  Copier<float, 1> scale_copier_;
};

}  // namespace tilemoe::gemm
