// The producer warps that gather a work tile's rows of A by cp.async, beside packed weights. The
// consumers are short of issue slots, so a copy here takes about three instructions.
#pragma once

#include "op_kernel/gemm/sm90/chain.h"

namespace tilemoe::gemm {

template <int32_t kKey>
class PackedRowProducer {
 public:
  __device__ PackedRowProducer(const KernelArgs& args, const Tiling& tiling,
                               const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(tiling.gemm),
        pipeline_(pipeline),
        aligned_(is_aligned(args, params_)) {}

  __device__ void produce(const WorkTile& work, int rows, PipelineState& stage) const {
    aligned_ ? gather(work, rows, stage) : copy_by_bytes(work, stage);
  }

 private:
  using Pipe = Pipeline<kKey>;
  static constexpr int kRows = Pipe::kRows;
  static constexpr int kDepth = Pipe::kStageKBlocks;
  static constexpr int kStep = kRows > 128 ? 16 : 8;  // The rows between two checks for the end.
  static constexpr int kSweep = kRowProducerThreads / kKBlockWords;  // The rows copied at once,
  static constexpr int kWarpSweep = wave::kSize / kKBlockWords;      // and a warp's part of them.
  static_assert(kSweep == 8, "a thread's words all have one swizzle");

  __device__ static unsigned thread() { return hopper::fresh_thread() % kRowProducerThreads; }

  template <class Fill>
  __device__ void each_stage(const WorkTile& work, PipelineState& stage, Fill fill) const {
    await_rows<kKey>(args_, params_, work);
    for (const int k_block : Stride<int>{0, params_.k_blocks, kDepth}) {
      pipeline_.empty(stage.index).sleep(stage.phase ^ 1);
      fill(k_block);
      stage.advance();
    }
  }

  __device__ const std::byte* source(const RowTile& tile, int row) const {
    const Route route = FewRoutes<kKey>::route(args_, tile, row < tile.rows ? row : 0);
    return args_.rows(params_.a.values).at(route.token, route.choice);
  }

  // Where the thread's row of each sweep starts, in words from `a`. Each lane looks up a few of its
  // warp's rows.
  __device__ void locate(const RowTile& tile, const std::byte* a,
                         uint32_t (&starts)[kRows / kSweep]) const {
    constexpr int kSweepsAtOnce = wave::kSize / kWarpSweep;
    const unsigned lane = thread() % wave::kSize;
    const unsigned own_row =
        lane / kWarpSweep * kSweep + thread() / wave::kSize * kWarpSweep + lane % kWarpSweep;
    uint32_t found[ceil_div(kRows / kSweep, kSweepsAtOnce)];
    TILEMOE_UNROLL
    for (int i = 0; i < std::ssize(found); ++i)
      found[i] = (source(tile, own_row + i * kSweepsAtOnce * kSweep) - a) / sizeof(Word);
    TILEMOE_UNROLL
    for (int sweep = 0; sweep < kRows / kSweep; ++sweep)
      starts[sweep] = wave::shuffle(found[sweep / kSweepsAtOnce],
                                    sweep % kSweepsAtOnce * kWarpSweep + lane / kKBlockWords);
  }

  __device__ void gather(const WorkTile& work, int rows, PipelineState& stage) const {
    const std::byte* a = args_.rows(params_.a.values).at(0);
    uint32_t starts[kRows / kSweep];
    locate(work.tile, a, starts);
    const int row = thread() / kKBlockWords;
    const int word = thread() % kKBlockWords;
    const uint32_t first_to = shared_address(Pipe::row(0)) + swizzled(row, word) * sizeof(Word);
    // Past a row's end and past the last row come zeros. Those draw less power, and at the power
    // limit that is speed.
    const int end = params_.row_bytes / static_cast<int>(sizeof(Word)) - word;
    const int own_rows = rows - row;
    const Word* from = reinterpret_cast<const Word*>(a) + word;
    each_stage(work, stage, [&](int k_block) {
      const uint32_t to = first_to + stage.index * Pipe::kStageRows * kKBlockBytes;
      TILEMOE_UNROLL
      for (int first = 0; first < kRows; first += kSweep) {
        if (first % kStep == 0 && first > 0 && first >= rows) break;
        const Word* words = hopper::word_at(from, starts[first / kSweep]);
        TILEMOE_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          hopper::gather_word(to + (i * kRows + first) * kKBlockBytes, words + i * kKBlockWords,
                              first < own_rows && (k_block + i) * kKBlockWords < end);
        }
      }
      from += kDepth * kKBlockWords;
      pipeline_.full(stage.index).arrive_after_copies();
    });
  }

  __device__ void copy_by_bytes(const WorkTile& work, PipelineState& stage) const {
    each_stage(work, stage, [&](int k_block) {
      const int word = thread() % kKBlockWords;
      for (const int row :
           Stride<int>{static_cast<int>(thread() / kKBlockWords), Pipe::kStageRows, kSweep}) {
        const int offset =
            (k_block + row / kRows) * kKBlockBytes + word * static_cast<int>(sizeof(Word));
        reinterpret_cast<Word*>(Pipe::row(stage.index))[swizzled(row, word)] =
            read_bytes(source(work.tile, row % kRows) + offset, params_.row_bytes - offset);
      }
      hopper::fence_async_proxy();
      pipeline_.full(stage.index).arrive();
    });
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipe& pipeline_;
  const bool aligned_;
};

}  // namespace tilemoe::gemm
