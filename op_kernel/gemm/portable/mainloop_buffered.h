// The portable GEMM's mainloop for chips without asynchronous copies, such as CDNA: k-blocks are
// prefetched into registers. Rows that several waves use go on from there to a stage in shared
// memory. B rows that only one wave uses are loaded as its fragments, and skip the stage.
//
// The compiler places the waits for loads, and counts exactly only in straight code. So a steady
// loop has no branch around a load, and no masks: rows past the last repeat it, and their results
// are dropped. A second loop takes the last k-blocks, and those that are short or unaligned.
#pragma once

#include "op_kernel/gemm/portable/operands.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class BufferedMainloop : TileOperands {
 public:
  static constexpr bool kTakesScales = config_of(kKey).takes_scaled;
  static constexpr bool kStagesB = config_of(kKey).stages_b(kAbilities);

  // A barrier must come before prologue().
  __device__ BufferedMainloop(const KernelArgs& args, const GemmParams& params,
                              const SharedLayout& layout, const WorkTile& work)
      : TileOperands(args, params, layout, work, {kRows, kBRows}, kTakesScales),
        whole_k_blocks_(aligned_ ? least(k_blocks_, row_bytes_ / kKBlockBytes) : 0) {
    // A thread without a scale of its own loads one all the same, to save the branch.
    if (scale_.next == nullptr) scale_.next = args.rows(params.a.scales).data;
  }

  // Takes the addresses of the thread's first words into registers.
  __device__ void prologue() {
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) staged_from_[i] = source(row(i), word() * sizeof(Word));
    if constexpr (!kStagesB) {
      const matrix::Quad mine = b_quad();
      TILEMOE_UNROLL
      for (int n = 0; n < kN; ++n) {
        const int b_row = (wave::index() * kN + n) * matrix::kRows + mine.row;
        b_from_[n] = source(kRows + b_row, mine.word * sizeof(Word));
      }
    }
  }

  // All threads call `use(KBlock)` for each k-block in order.
  template <bool kScaled, class Use>
  __device__ void run(Use use) {
    Held held[kDepth]{};
    if (whole_k_blocks_ > 0) {
      TILEMOE_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        load_staged<kScaled, kWhole>(held[d], least(d, whole_k_blocks_ - 1));
        load_b<kWhole>(held[d], least(d, whole_k_blocks_ - 1));
        matrix::keep_order();
      }
    }

    int k_block = 0;
    for (; k_block + kDepth < whole_k_blocks_; k_block += kDepth) {
      TILEMOE_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const int ahead = least(k_block + d + kDepth, whole_k_blocks_ - 1);
        store<kScaled>(held[d]);
        load_staged<kScaled, kWhole>(held[d], ahead);
        matrix::keep_order();
        consume(held[d], use);
        matrix::keep_order();
        load_b<kWhole>(held[d], ahead);
        matrix::keep_order();
      }
    }

    for (; k_block < k_blocks_; ++k_block) {
      if (k_block >= whole_k_blocks_) {
        load_staged<kScaled, kRagged>(held[0], k_block);
        load_b<kRagged>(held[0], k_block);
      }
      store<kScaled>(held[0]);
      consume(held[0], use);
      TILEMOE_UNROLL
      for (int d = 1; d < kDepth; ++d) held[d - 1] = held[d];
    }
    block::sync();
  }

  // The same for unscaled operands that are both staged, with the fragments double-buffered.
  // `load(words, first_word)` returns a step's, and `use(fragments, half)` multiplies half of their
  // rows of A. The MMAs run a step behind, so that some cover each read of the stage and the writes
  // of the next k-block. The matrix units then have work between any two barriers.
  template <class Load, class Use>
  __device__ void run_double_buffered(Load load, Use use) {
    static_assert(kStagesB && kSteps == 2);
    Held held;
    load_staged<false, kRagged>(held, 0);
    store<false>(held);
    load_staged<false, kRagged>(held, 1);

    decltype(load(words(), 0)) back{};
    const auto advance = [&](auto load_ahead) {
      block::sync();
      const auto front = load(words(), 0);
      matrix::keep_order();
      use(back, 0);
      use(back, 1);
      back = load(words(), matrix::kWords);
      matrix::keep_order();
      use(front, 0);
      leave_stage();
      store<false>(held);
      load_ahead();
      use(front, 1);
    };
    int k_block = 0;
    for (; k_block + 2 < whole_k_blocks_; ++k_block) {
      advance([&] { load_staged<false, kWhole>(held, k_block + 2); });
      matrix::interleave_copies<kSweeps>();
    }
    for (; k_block < k_blocks_; ++k_block)
      advance([&] { load_staged<false, kRagged>(held, k_block + 2); });
    use(back, 0);
    use(back, 1);
    block::sync();
  }

 private:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kBRows = config_of(kKey).tile.b_rows;
  static constexpr int kStagedRows = config_of(kKey).staged_rows(kAbilities);
  static constexpr int kScales = config_of(kKey).stage_scales();
  static constexpr int kDepth = config_of(kKey).register_stages;
  static constexpr int kN = config_of(kKey).wave_tile.b_rows / matrix::kRows;
  static constexpr int kThreads = config_of(kKey).waves() * wave::kSize;

  // The rows that all threads stage at once. Surplus threads repeat the loads of the first.
  static constexpr int kSweep = least(kThreads / kKBlockWords, kStagedRows);
  static constexpr int kSweeps = kStagedRows / kSweep;
  static_assert(kBRows <= kThreads && kScales <= kThreads && kStagedRows % kSweep == 0);

  // Whether a k-block is known to be of whole aligned words. Otherwise it may even lie past the
  // end.
  enum Shape { kWhole, kRagged };

  // A thread's share of a k-block.
  struct Held {
    NativeWord staged[kSweeps];
    NativeWord b[kStagesB ? 1 : kSteps * kN];
    float scale;
  };

  __device__ static int row(int sweep) {
    return sweep * kSweep + static_cast<unsigned>(block::thread()) / kKBlockWords % kSweep;
  }

  // Where the lane's word of a fragment of B lies.
  __device__ static matrix::Quad b_quad() {
    return matrix::quad_at(matrix::Side::kB, wave::lane(), 0);
  }

  __device__ Word* words() const {
    return static_cast<Word*>(block::shared_base()) + stage_ * kStagedRows * kKBlockWords;
  }

  __device__ float* scales() const { return block::shared(layout_.scales) + stage_ * kScales; }

  // `first` is word `word` of a row whose words lie `spread` apart. Returns the one `offset` bytes
  // further along the row, with zeros past its end.
  template <Shape kShape>
  __device__ NativeWord load_word(const std::byte* first, unsigned word, unsigned spread,
                                  unsigned offset) const {
    const std::byte* from = as_global(first) + offset * spread;
    if constexpr (kShape == kRagged) {
      const int left = row_bytes_ - static_cast<int>(offset + word * sizeof(Word));
      if (left <= 0 || !aligned_) return bit_cast<NativeWord>(read_bytes(from, left));
    }
    return *reinterpret_cast<const NativeWord*>(from);
  }

  template <bool kScaled, Shape kShape>
  __device__ void load_staged(Held& held, int k_block) const {
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) {
      held.staged[i] =
          load_word<kShape>(staged_from_[i], word(), spread(row(i)), k_block * kKBlockBytes);
    }
    if constexpr (kScaled) {
      const std::byte* from = as_global(scale_.next) + k_block * scale_.stride;
      held.scale =
          kShape == kWhole || has_scale(k_block) ? *reinterpret_cast<const float*>(from) : 0;
    }
  }

  template <Shape kShape>
  __device__ void load_b(Held& held, int k_block) const {
    if constexpr (!kStagesB) {
      TILEMOE_UNROLL
      for (int i = 0; i < kSteps * kN; ++i) {
        const int step = i % kSteps;  // Both halves of a cache line are asked for together.
        held.b[step * kN + i / kSteps] =
            load_word<kShape>(b_from_[i / kSteps], b_quad().word, b_spread_,
                              k_block * kKBlockBytes + step * matrix::kWords * sizeof(Word));
      }
    }
  }

  template <bool kScaled>
  __device__ void store(const Held& held) const {
    const int thread = block::thread();
    if (kSweep * kKBlockWords == kThreads || thread < kSweep * kKBlockWords) {
      Word* to = words() + swizzled(row(0), word());
      TILEMOE_UNROLL
      for (int i = 0; i < kSweeps; ++i)
        *reinterpret_cast<NativeWord*>(to + i * kSweep * kKBlockWords) = held.staged[i];
    }
    if (kScaled && thread < kScales) scales()[thread] = held.scale;
  }

  template <class Use>
  __device__ void consume(const Held& held, Use use) {
    block::sync();
    use(KBlock{words(), scales(), held.b});
    leave_stage();
  }

  // After this the thread may store the next k-block. Of two stages, the other has been free since
  // the last barrier.
  __device__ void leave_stage() {
    if (kStagesB && layout_.stages == 1) {
      block::sync();
    } else {
      stage_ ^= 1;
    }
  }

  const int whole_k_blocks_;
  int stage_ = 0;
  const std::byte* staged_from_[kSweeps];
  const std::byte* b_from_[kN];
};

}  // namespace tilemoe::gemm
