// The portable GEMM's mainloop for chips with asynchronous copies (cp.async): a multistage pipeline
// in shared memory, which all threads fill.
//
// A stage holds one k-block of each of the tile's rows of A, and then of its B rows. The copies run
// stages - 1 k-blocks ahead. One barrier a k-block then tells both that every thread's part of this
// stage has arrived, and that every wave has left the previous stage, which the next copies refill.
#pragma once

#include "op_kernel/gemm/portable/operands.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class AsyncMainloop : TileOperands {
 public:
  static constexpr bool kTakesScales = config_of(kKey).takes_scaled;
  static constexpr bool kStagesB = true;

  // A barrier must come before prologue().
  __device__ AsyncMainloop(const KernelArgs& args, const GemmParams& params,
                           const SharedLayout& layout, const WorkTile& work)
      : TileOperands(args, params, layout, work, {kRows, kBRows}, kTakesScales),
        a_end_(work.tile.rows),
        b_end_(kRows + (params.desc.gate == Gate::kNone ? params.desc.n - work.column : kBRows)) {}

  // Starts the copies of the first k-blocks.
  __device__ void prologue() {
    for (const int k_block : one_by_one(ahead())) start_copies(k_block, k_block);
  }

  // All threads call `use(KBlock)` for each k-block in order.
  template <bool kScaled, class Use>
  __device__ void run(Use use) {
    // Waves i and i + 4 share a tensor core. One issues its copies while the other issues MMAs.
    const bool copies_later = kThreads > 4 * wave::kSize && stages() > 2 && wave::index() >= 4;
    int previous = stages() - 1;
    for (const int k_block : one_by_one(k_blocks_)) {
      const int stage = previous + 1 == stages() ? 0 : previous + 1;
      finish_copies(k_block, stage);
      block::sync();
      if (!copies_later) start_copies(k_block + ahead(), previous);
      use(KBlock{words(stage), scales(stage), nullptr});
      if (copies_later) start_copies(k_block + ahead(), previous);
      previous = stage;
    }
    block::sync();
  }

  // The same with the fragments double-buffered in registers, for unscaled operands.
  // `load(words, first_word)` returns a step's fragments one step before `use(fragments, half)`
  // multiplies each half of their rows of A. So the tensor cores have work across the barrier, and
  // copies are issued a few at a time between MMAs.
  template <class Load, class Use>
  __device__ void run_double_buffered(Load load, Use use) {
    constexpr int kSweepsPerStep = kSweeps / (kSteps - 1);  // The last step issues no copies.
    static_assert(kSweepsPerStep * (kSteps - 1) * kSweep == kRows + kBRows);
    constexpr int kFirstHeld = kShortOfRegisters ? kRows / kSweep : 0;  // Then A's are reread.
    const std::byte* sources[kSweeps];
    TILEMOE_UNROLL
    for (int i = kFirstHeld; i < kSweeps; ++i) sources[i] = source(row(i), 0);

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
        use(fragments, 0);
        use(fragments, 1);
        for_each_word(k_block + ahead(), previous, [&](int i, Word* to, bool wanted) {
          if (i / kSweepsPerStep != step || !aligned_) return;
          const unsigned bytes =
              offset(k_block + ahead()) < row_bytes_ ? offset(k_block + ahead()) : 0;
          const std::byte* from =
              i < kFirstHeld ? source(row(i), bytes) : sources[i] + bytes * spread(row(i));
          start_copy(to, reinterpret_cast<const Word*>(from), wanted);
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

  __device__ static Word* words(int stage) {
    return static_cast<Word*>(block::shared_base()) + stage * (kRows + kBRows) * kKBlockWords;
  }

  __device__ float* scales(int stage) const {
    return block::shared(layout_.scales) + stage * kScales;
  }

  __device__ int stages() const { return layout_.stages; }
  __device__ bool copies_scale() const { return kTakesScales && scale_.next != nullptr; }
  __device__ int ahead() const { return stages() - 1; }

  __device__ static int offset(int k_block) {
    return k_block * kKBlockBytes + word() * sizeof(Word);
  }
  __device__ static int row(int sweep) {
    return sweep * kSweep + static_cast<unsigned>(block::thread()) / kKBlockWords % kSweep;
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
      for_each_word(k_block, stage,
                    [&](int i, Word* to, bool wanted) { start_copy(to, from[i], wanted); });
    }
    if (copies_scale() && k_block < k_blocks_) {
      start_copy(scales(stage) + block::thread(), reinterpret_cast<const float*>(scale_.next),
                 has_scale(k_block));
      scale_.next += scale_.stride;
    }
    commit_copies();
  }

  // Unaligned operands are read only here, a byte at a time.
  __device__ void finish_copies(int k_block, int stage) {
    await_copies(ahead() - 1);
    if (aligned_) return;
    for (const int mine : Stride<int>{row(0), kRows + kBRows, block::threads() / kKBlockWords}) {
      words(stage)[swizzled(mine, word())] =
          read_bytes(source(mine, offset(k_block)), row_bytes_ - offset(k_block));
    }
  }

  // The stage's first unused row of A, and of B. Unused rows are zero-filled and not loaded: were
  // B's last row repeated, all cores would queue for it in L2.
  const int a_end_;
  const int b_end_;
};

}  // namespace tilemoe::gemm
