// The portable GEMM's mainloop for a packed B. Each wave has a panel of its own, so its records go
// from global memory straight to registers, and are widened there into the MMAs' fragments. A goes
// to one of two stages, through registers or by asynchronous copies.
//
// As in mainloop_buffered.h, the loop has no branch around a load and no masks. It needs no second
// loop either: rows and k-blocks past the last repeat it, and in a half-empty last record the
// weights of zero meet a repeat of A's last word.
#pragma once

#include "op_kernel/gemm/dequantize.h"
#include "op_kernel/gemm/portable/operands.h"

namespace tilemoe::gemm {

// How a wave holds a panel, as two MMA tiles. A record gives a lane two neighbouring rows at once.
// In a wave of 64 they are the same row of both tiles. A wave of 32 has a tile for each half of the
// panel, and they are its rows r and r + 8.
struct PanelFragments {
  static constexpr int kTiles = kPanelRows / matrix::kRows;
  static constexpr int kPairsPerLane = 64 / wave::kSize;  // Of rows.
  static constexpr int kPairsAtOnce = wave::kSize / 4;

  // Which pair of rows a lane has first, and which of the four shares of their columns.
  __device__ static int pair(int lane) { return matrix::quad_at(matrix::Side::kB, lane, 0).row; }
  __device__ static int share(unsigned lane) { return wave::kSize == 64 ? lane / 16 : lane % 4; }

  // For a row of the lane's i-th pair, and its j-th pair of columns.
  __device__ uint32_t& at(int i, int row, int j) {
    return wave::kSize == 64 ? words[j / 4][row].parts[j % 4]
                             : words[j / 2 % kSteps][i].parts[2 * row + j % 2];
  }

  Word words[kSteps][kTiles];
};

template <int32_t kKey>
class PackedMainloop : TileOperands {
 public:
  // A barrier must come before run().
  __device__ PackedMainloop(const KernelArgs& args, const GemmParams& params,
                            const SharedLayout& layout, const WorkTile& work)
      : TileOperands(args, params, layout, work, {kRows, 0}, false) {
    const GemmDesc& desc = params.desc;
    const int columns = desc.gate == Gate::kInterleaved ? kPanelRows / 2 : kPanelRows;
    const int row = weight_row(params, work, wave::index() * columns);
    panel_ = args.view(desc.b.values).at(work.tile.expert, row & -kPanelRows);
    const uint64_t alignment =
        args.rows(params.a.values).alignment() | reinterpret_cast<uintptr_t>(panel_);
    aligned_ = kAbilities.unaligned_loads || alignment % sizeof(Word) == 0;
  }

  // The factor of a row of the wave's panel. A wave collective.
  __device__ float factor(const GemmDesc& desc, int row) const {
    const std::byte* trailer = as_global(panel_) + desc.packing.factors_offset(desc.k);
    return factor_of(aligned_ ? trailer : realigned(trailer, kTrailerBytes), row,
                     PanelTag::of(desc.packing, desc.k));
  }

  // All threads call `use(stage, PanelFragments)` for each k-block in order. A wave widens before
  // the barrier, while others may still multiply.
  template <class Dequantizer, class Use>
  __device__ void run(const Dequantizer& dequantizer, ScalePart part, Use use) {
    keep_rolled(
        lane_);  // Or every format's offsets would stay in registers through all work tiles.
    if constexpr (kCopiesA) start_copies(0);
    Held<Dequantizer> held[kDepth]{};
    TILEMOE_UNROLL
    for (int d = 0; d < kDepth; ++d) load(dequantizer, held[d], d);

    for (const int first : Stride<int>{0, k_blocks_, kDepth}) {
      TILEMOE_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        const int k_block = first + d;
        Word* stage = stage_of(kDepth > 1 ? d : first);
        if (!aligned_) {
          load_unaligned(dequantizer, held[d], k_block, stage);
        } else if constexpr (!kCopiesA) {
          TILEMOE_UNROLL
          for (int i = 0; i < kSweeps; ++i) store(bit_cast<Word>(held[d].a[i]), i, stage);
        }
        if (part != ScalePart::kWhole) [[unlikely]] {
          matrix::keep_order();  // Or this would be computed always, and then selected.
          TILEMOE_UNROLL
          for (auto& stored : held[d].b) dequantizer.keep_part(part, stored);
        }
        const PanelFragments b = widened(dequantizer, held[d]);
        matrix::keep_order();
        load(dequantizer, held[d], k_block + kDepth);
        if constexpr (kCopiesA) await_copies(0);
        block::sync();
        if constexpr (kCopiesA) start_copies(k_block + 1);
        if (d == 0 || k_block < k_blocks_) use(stage, b);
        matrix::keep_order();
      }
    }
    block::sync();
  }

 private:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kStageWords = kRows * kKBlockWords;
  static constexpr int kDepth = config_of(kKey).register_stages;
  static constexpr int kThreads = config_of(kKey).waves() * wave::kSize;

  // A k-block ahead is all that a large tile needs, and it has no registers to spare.
  static constexpr bool kCopiesA = kAbilities.async_copies && kDepth == 1;

  // The rows of A that all threads stage at once. Surplus threads repeat the loads of the first.
  static constexpr int kSweeps = ceil_div(kRows, kThreads / kKBlockWords);
  static constexpr int kSweep = kRows / kSweeps;
  static_assert(kSweep * kSweeps == kRows && kSweep % 8 == 0);
  static_assert(kRecordColumns * sizeof(uint16_t) == kKBlockBytes &&
                (kDepth == 1 || kDepth % 2 == 0));

  // A thread's share of a k-block.
  template <class Dequantizer>
  struct Held {
    typename Dequantizer::Stored b[PanelFragments::kPairsPerLane];
    NativeWord a[kSweeps];
  };

  __device__ static int row(int sweep) {
    return sweep * kSweep + static_cast<unsigned>(block::thread()) / kKBlockWords % kSweep;
  }

  __device__ static Word* stage_of(unsigned k_block) {
    return static_cast<Word*>(block::shared_base()) + k_block % 2 * kStageWords;
  }

  __device__ const std::byte* a_at(int sweep, int k_block) const {
    const unsigned offset = k_block * kKBlockBytes + word() * sizeof(Word);
    return as_global(source(row(sweep), least<unsigned>(offset, row_bytes_ - sizeof(Word))));
  }

  __device__ const std::byte* record_at(int k_block, unsigned bytes) const {
    return as_global(panel_) + least(k_block, k_blocks_ - 1) * bytes;
  }

  template <class Dequantizer>
  __device__ void load_record(const Dequantizer& dequantizer, Held<Dequantizer>& held,
                              const std::byte* record) const {
    TILEMOE_UNROLL
    for (int i = 0; i < PanelFragments::kPairsPerLane; ++i) {
      const int pair = i * PanelFragments::kPairsAtOnce + PanelFragments::pair(lane_);
      held.b[i] = dequantizer.load(record, dequantizer.offsets(pair, PanelFragments::share(lane_)));
    }
  }

  template <class Dequantizer>
  __device__ void load(const Dequantizer& dequantizer, Held<Dequantizer>& held, int k_block) const {
    if (aligned_) {
      if constexpr (!kCopiesA) {
        TILEMOE_UNROLL
        for (int i = 0; i < kSweeps; ++i)
          held.a[i] = *reinterpret_cast<const NativeWord*>(a_at(i, k_block));
      }
      load_record(dequantizer, held, record_at(k_block, dequantizer.record_bytes()));
    }
    matrix::keep_order();
  }

  __device__ void start_copies(int k_block) const {
    if (!aligned_ || k_block == k_blocks_) return;
    Word* to = stage_of(k_block) + swizzled(row(0), word());
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i)
      start_copy(to + i * kSweep * kKBlockWords, reinterpret_cast<const Word*>(a_at(i, k_block)),
                 true);
    commit_copies();
  }

  // A byte at a time, and only when the k-block is needed. A goes straight to its stage.
  template <class Dequantizer>
  __device__ void load_unaligned(const Dequantizer& dequantizer, Held<Dequantizer>& held,
                                 int k_block, Word* stage) const {
    const int left = row_bytes_ - k_block * kKBlockBytes - static_cast<int>(word() * sizeof(Word));
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) store(read_bytes(a_at(i, k_block), left), i, stage);
    const int bytes = dequantizer.record_bytes();
    load_record(dequantizer, held, realigned(record_at(k_block, bytes), bytes));
  }

  // The wave's aligned copy, in shared memory.
  __device__ const std::byte* realigned(const std::byte* from, int bytes) const {
    std::byte* to = block::shared(layout_.realigned) + wave::index() * kLargestRecordBytes;
    wave::sync();
    for (const int i : Stride<int>{lane_, bytes, wave::kSize}) to[i] = from[i];
    wave::sync();
    return to;
  }

  // A lane's weights are every fourth pair of columns. In a wave of 64 its fragment of A is one
  // word, so the pairs of four words are transposed to match.
  __device__ static void store(const Word& own, int sweep, Word* stage) {
    if (kSweep * kKBlockWords < kThreads && block::thread() >= kSweep * kKBlockWords) return;
    Word* rows = stage + sweep * kSweep * kKBlockWords;
    if constexpr (wave::kSize == 64) {
      TILEMOE_UNROLL
      for (unsigned part = 0; part < 4; ++part)
        rows[swizzled(row(0), word() / 4 * 4 + part)].parts[word() % 4] = own.parts[part];
    } else {
      rows[swizzled(row(0), word())] = own;
    }
  }

  template <class Dequantizer>
  __device__ static PanelFragments widened(const Dequantizer& dequantizer,
                                           const Held<Dequantizer>& held) {
    PanelFragments fragments;
    TILEMOE_UNROLL
    for (int i = 0; i < PanelFragments::kPairsPerLane; ++i) {
      dequantizer.widen(held.b[i],
                        [&](int row, int j, uint32_t pair) { fragments.at(i, row, j) = pair; });
    }
    // Or the compiler would widen after the next loads, which then need other registers, and
    // copies.
    TILEMOE_UNROLL
    for (int i = 0; i < kSteps * PanelFragments::kTiles; ++i) {
      Word& fragment = fragments.words[i / PanelFragments::kTiles][i % PanelFragments::kTiles];
      auto whole = bit_cast<NativeWord>(fragment);
      keep_whole(whole);
      fragment = bit_cast<Word>(whole);
    }
    return fragments;
  }

  const std::byte* panel_;
  int lane_ = wave::lane();
};

}  // namespace tilemoe::gemm
