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

struct KBlock {
  const Word* words;    // By swizzled(row, word). Channels follow the rows.
  const float* scales;  // Of each row, and then with block scales of each 16 channels.
};

template <int32_t kKey>
class Mainloop {
 public:
  // Every thread then needs a barrier before fill().
  __device__ Mainloop(const KernelArgs& args, const GemmParams& params, const SharedLayout& layout,
                      const WorkTile& work)
      : layout_(layout),
        first_k_block_(first_k_block(params, work.slice)),
        k_blocks_(first_k_block(params, work.slice + 1) - first_k_block_),
        row_bytes_(params.desc.row_bytes() - first_k_block_ * kKBlockBytes),
        spread_(params.desc.shuffled ? kShuffledRows : 1),
        rows_(work.tile.rows),
        end_(kRows +
             (params.desc.gate == Gate::kNone ? params.desc.columns - work.column : kBRows)) {
    const GemmDesc& desc = params.desc;
    const View in = args.rows(params.in.values);
    const View weights = args.view(desc.weights);
    const std::byte** sources = block::shared(layout.sources);
    aligned_ = (in.alignment() | weights.alignment() | row_bytes_) % sizeof(Word) == 0;

    // Rows and channels past the last get an address too, so that copying needs no branch.
    const int thread = block::thread();
    const int skipped = first_k_block_ * kKBlockBytes;
    if (thread < kRows) {
      const Route route = args.route(work.tile, least(thread, rows_ - 1));
      sources[thread] = in.at(route.token, route.choice) + skipped;
      if (const View scales = args.rows(params.in.scales); scales && kKey != kWide)
        scale_ = {scales.at(route.token, route.choice), scales.strides.column};
    }
    if (thread < kBRows) {
      const int row = weight_row(params, work, thread);
      sources[kRows + thread] =
          weights_at(weights, desc, work.tile.expert, row) + skipped * spread_;
    }
    if (kKey != kWide && desc.block_scales && thread >= kRows && thread < kScales) {
      const View scales = args.view(desc.scales);
      const int row = weight_row(params, work, (thread - kRows) * 16);
      scale_ = {scales.at(work.tile.expert, row / kGroupColumns), scales.strides.column};
    }
    scale_.next += first_k_block_ * scale_.stride;
  }

  __device__ void fill() {
    for (const int k_block : one_by_one(ahead())) start_copies(k_block, k_block);
  }

  // All threads call `use(Step)` for each step in order.
  template <class Use>
  __device__ void run(Use use) {
    // Waves i and i + 4 share a matrix unit. One starts its copies while the other multiplies.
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

  // The same for 16 bits and several stages, in slices of a step. `load(words, first_word)` returns
  // a slice's operands, one slice before `use` takes them. So the matrix units have work across the
  // barrier, and copies start a few at a time between products.
  template <class Load, class Use>
  __device__ void run_in_slices(Load load, Use use) {
    constexpr int kSlices = kKBlockWords / matrix::kWords;
    constexpr int kShare = kSweeps / (kSlices - 1);  // The last slice starts no copies.
    static_assert(kShare * (kSlices - 1) * kSweep == kRows + kBRows);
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
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          commit_copies();
          previous = stage;
          stage = stage + 1 == stages() ? 0 : stage + 1;
          finish_copies(k_block + 1, stage);
          block::sync();
        }
        const auto operands = next;
        next = load(words(stage), (slice + 1) % kSlices * matrix::kWords);
        use(operands);
        for_each_word(k_block + ahead(), previous, [&](int i, Word* to, bool wanted) {
          if (i / kShare != slice || !aligned_) return;
          const unsigned bytes =
              offset(k_block + ahead()) < row_bytes_ ? offset(k_block + ahead()) : 0;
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
  static constexpr int kBRows = shape_of(kKey).b_rows;
  static constexpr int kScales = shape_of(kKey).stage_scales();
  static constexpr int kThreads = shape_of(kKey).waves() * wave::kSize;
  static constexpr int kSweep = kThreads / kKBlockWords;  // The rows that all threads copy at once.
  static constexpr int kSweeps = ceil_div(kRows + kBRows, kSweep);
  static_assert(kBRows <= kThreads && kScales <= kThreads);

  __device__ static int first_k_block(const GemmParams& params, int slice) {
    return slice * params.k_blocks >> params.desc.split_bits;
  }

  __device__ static Word* words(int stage) {
    return static_cast<Word*>(block::shared_base()) + stage * (kRows + kBRows) * kKBlockWords;
  }

  __device__ float* scales(int stage) const {
    return block::shared(layout_.scales) + stage * kScales;
  }

  __device__ int stages() const { return wave::kSize == 64 ? 1 : layout_.stages; }
  __device__ bool copies_scale() const { return kKey != kWide && scale_.next != nullptr; }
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

  __device__ unsigned spread(int row) const { return row < kRows ? 1 : spread_; }

  __device__ const std::byte* source(int row, unsigned offset) const {
    return block::shared(layout_.sources)[row] + offset * spread(row);
  }

  // Calls `copy(sweep, to, wanted)` for each of the thread's words of a step.
  template <class Copy>
  __device__ void for_each_word(int k_block, int stage, Copy copy) const {
    Word* to = words(stage) + swizzled(row(0), word());
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) {
      const bool wanted = offset(k_block) < row_bytes_ && row(i) < (row(i) < kRows ? rows_ : end_);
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

  // The scales that this thread copies, one a step.
  struct Cursor {
    const std::byte* next = nullptr;
    int64_t stride = 0;
  };

  const SharedLayout& layout_;
  const int first_k_block_;  // Of the item's slice of the depth.
  const int k_blocks_;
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
