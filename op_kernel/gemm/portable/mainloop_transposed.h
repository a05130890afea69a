// The portable GEMM's mainloop for a 16-bit B that is stored n-major, as [k, B rows].
//
// A thread prefetches a block of 8 × 8 elements into registers, a word from each of eight k. It
// transposes the block there, and stores a word to each of eight rows of an ordinary stage. So the
// MMAs, the epilogue and the bits are those of a k-major B, and interleaved gates are parted on the
// way at no cost.
//
// As in mainloop_buffered.h, the steady loop has no branch around a load and no masks. A second
// loop takes the k-blocks that are short or unaligned.
#pragma once

#include "op_kernel/gemm/portable/operands.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class TransposedMainloop : TileOperands {
 public:
  static constexpr bool kTakesScales = false;
  static constexpr bool kStagesB = true;

  // A barrier must come before run().
  __device__ TransposedMainloop(const KernelArgs& args, const GemmParams& params,
                                const SharedLayout& layout, const WorkTile& work)
      : TileOperands(args, params, layout, work, {kRows, kBRows}, kTakesScales) {
    const GemmDesc& desc = params.desc;
    const View b = args.view(desc.b.values);
    const int first =
        kBlock * (block::thread() % kBThreads / kKBlockWords);  // Among the tile's B rows.
    const bool interleaved = desc.gate == Gate::kInterleaved;
    const int up = !interleaved && first >= params.tile_columns ? 1 : 0;
    const int row = interleaved ? 2 * work.column + first
                                : up * desc.n + work.column + first - up * params.tile_columns;
    const int end = (interleaved ? 2 : up + 1) * desc.n;

    b_from_ = b.at(work.tile.expert, row < end ? row : 0);  // Results past the end are dropped.
    b_pitch_ = b.strides.column;
    b_rows_ = end - row;
    to_first_ = kRows + (interleaved ? first / 2 : first);
    to_odd_ = interleaved ? params.tile_columns : 1;
    to_pair_ = interleaved ? 1 : 2;
    const uint64_t alignment = args.rows(params.a.values).alignment() | row_bytes_ |
                               reinterpret_cast<uintptr_t>(b.data) | end * kElement | b_pitch_ |
                               (interleaved ? 0 : desc.n * kElement);
    whole_k_blocks_ = alignment % sizeof(Word) == 0 ? row_bytes_ / kKBlockBytes : 0;
  }

  __device__ void prologue() {}

  // All threads call `use(KBlock)` for each k-block in order.
  template <bool kScaled, class Use>
  __device__ void run(Use use) {
    Held held[kDepth]{};
    if (whole_k_blocks_ > 0) {
      TILEMOE_UNROLL
      for (int d = 0; d < kDepth; ++d) load(held[d], d);
    }
    int k_block = 0;
    for (; k_block + kDepth <= whole_k_blocks_; keep_rolled(k_block += kDepth)) {
      TILEMOE_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        store(held[d]);
        load(held[d], k_block + d + kDepth);
        matrix::keep_order();
        consume(use);
        matrix::keep_order();
      }
    }
    static_assert(kDepth <= 2, "at most one whole k-block may be left");
    for (; k_block < k_blocks_; keep_rolled(++k_block)) {
      kDepth > 1 && k_block < whole_k_blocks_ ? store(held[0]) : copy_ragged(k_block);
      consume(use);
    }
    block::sync();
  }

 private:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kBRows = config_of(kKey).tile.b_rows;
  static constexpr int kThreads = config_of(kKey).waves() * wave::kSize;
  static constexpr int kStageWords = (kRows + kBRows) * kKBlockWords;
  static constexpr int kElement = sizeof(uint16_t);
  static constexpr int kBlock = sizeof(Word) / kElement;
  static constexpr int kDepth = kRows == matrix::kRows ? 2 : 1;  // The k-blocks in flight.

  // The threads that stage B, and the rows of A that are staged at once. Surplus threads repeat
  // the loads of the first.
  static constexpr int kBThreads = kBRows / kBlock * kKBlockWords;
  static constexpr int kSweep = least(kThreads / kKBlockWords, kRows);
  static constexpr int kSweeps = kRows / kSweep;
  static_assert(kBThreads <= kThreads && kRows % kSweep == 0);

  // A thread's share of a k-block. The eight k of its block of B are those of its word().
  struct Held {
    NativeWord a[kSweeps];
    NativeWord b[kBlock];
  };

  __device__ static int a_row(int sweep) {
    return sweep * kSweep + static_cast<unsigned>(block::thread()) / kKBlockWords % kSweep;
  }

  __device__ Word* stage() const {
    return static_cast<Word*>(block::shared_base()) + stage_ * kStageWords;
  }

  // After this the thread may store the next k-block. Of two stages, the other has been free since
  // the barrier.
  template <class Use>
  __device__ void consume(Use use) {
    block::sync();
    use(KBlock{stage(), nullptr, nullptr});
    if (layout_.stages == 1) block::sync();
    stage_ = layout_.stages - 1 - stage_;
  }

  __device__ static bool stages_a() { return block::thread() < kSweep * kKBlockWords; }
  __device__ static bool stages_b() { return block::thread() < kBThreads; }

  // Where the thread's word of one of its eight B rows lies in a stage.
  __device__ unsigned place_of(int row) const {
    int first = to_first_;
    keep_rolled(first);  // Or all eight places would stay in registers.
    return swizzled(first + row % 2 * to_odd_ + row / 2 * to_pair_, word());
  }

  __device__ const std::byte* a_at(int sweep, int k_block) const {
    return as_global(source(a_row(sweep), k_block * kKBlockBytes + word() * sizeof(Word)));
  }

  __device__ const std::byte* b_at(int k_block) const {
    return as_global(b_from_) + (k_block * kKBlockWords + word()) * kBlock * b_pitch_;
  }

  // Past the last whole k-block, that one is repeated.
  __device__ void load(Held& held, int wanted) const {
    const int k_block = least(wanted, whole_k_blocks_ - 1);
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i)
      held.a[i] = *reinterpret_cast<const NativeWord*>(a_at(i, k_block));
    const std::byte* b = b_at(k_block);
    int64_t pitch = b_pitch_;
    keep_rolled(pitch);  // Or its eight multiples would each take two registers.
    TILEMOE_UNROLL
    for (int k = 0; k < kBlock; ++k, b += pitch)
      held.b[k] = *reinterpret_cast<const NativeWord*>(b);
  }

  // A byte at a time, with zeros past k and past the last B row.
  __device__ void copy_ragged(int k_block) const {
    Word* words = stage();
    const int left = row_bytes_ - k_block * kKBlockBytes - static_cast<int>(word() * sizeof(Word));
    for (const int i : one_by_one(stages_a() ? kSweeps : 0))
      words[swizzled(a_row(i), word())] = read_bytes(a_at(i, k_block), left);
    for (const int row : one_by_one(stages_b() ? kBlock : 0)) {
      auto* bytes = reinterpret_cast<std::byte*>(words + place_of(row));
      for (const int i : one_by_one(sizeof(Word))) {
        const std::byte* from = b_at(k_block) + i / kElement * b_pitch_ + row * kElement;
        bytes[i] = row < b_rows_ && i < left ? from[i % kElement] : std::byte{0};
      }
    }
  }

  // Eight neighbouring lanes write the eight words of one row, which lie in different banks.
  __device__ void store(const Held& held) const {
    Word* words = stage();
    if (stages_a()) {
      TILEMOE_UNROLL
      for (int i = 0; i < kSweeps; ++i)
        *reinterpret_cast<NativeWord*>(words + swizzled(a_row(i), word())) = held.a[i];
    }
    if (!stages_b()) return;
    transpose_block(held.b, [&](int row, const Word& own) { words[place_of(row)] = own; });
  }

  int whole_k_blocks_;
  int stage_ = 0;
  const std::byte* b_from_;  // The thread's first B row, at k = 0.
  int64_t b_pitch_;          // From one k to the next.
  int b_rows_;               // How many there are from that one on.
  int to_first_;             // The stage's row for that one.
  int to_odd_;               // From the stage's row for an even B row to that for the next,
  int to_pair_;              // and to that for the next but one.
};

}  // namespace tilemoe::gemm
