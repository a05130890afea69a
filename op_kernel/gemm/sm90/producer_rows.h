// The producer warps that gather a work tile's rows of A, and both operands' scales, by cp.async.
#pragma once

#include "op_kernel/gemm/sm90/chain.h"
#include "op_kernel/gemm/sm90/row_boxes.h"
#include "op_kernel/gemm/sm90/unaligned.h"

namespace tilemoe::gemm {

template <int32_t kKey, bool kTransposed>
class RowProducer {
 public:
  __device__ RowProducer(const KernelArgs& args, const Tiling& tiling,
                         const Pipeline<kKey>& pipeline)
      : args_(args),
        params_(tiling.gemm),
        pipeline_(pipeline),
        aligned_(is_aligned(args, params_)),
        boxes_(args, params_, tiling.tma, pipeline) {}

  __device__ void produce(const WorkTile& work, int rows, PipelineState& stage) {
    locate(work);
    const auto each_k_block = [&](auto copy_rows) {
      await_rows<kKey>(args_, params_, work);
      for (const int k_block : one_by_one(params_.k_blocks)) {
        pipeline_.empty(stage.index).wait(stage.phase ^ 1);
        if (scaled_) copy_scales(k_block, stage.index);
        copy_rows(k_block);
        stage.advance();
      }
    };
    if (boxes_) {
      const int end = uniform(work.tile.first) + rows;
      each_k_block([&](int k_block) {
        const hopper::Barrier full = pipeline_.full(stage.index);
        boxes_.load(k_block, rows, end, Pipeline<kKey>::row(stage.index), full);
        full.arrive_after_copies();
      });
    } else if (aligned_) [[likely]] {
      const Offsets own = offsets();
      each_k_block([&](int k_block) { gather(own, k_block, stage.index, rows); });
    } else {
      each_k_block([&](int k_block) { copy_by_bytes(work, k_block, stage.index); });
    }
  }

 private:
  static constexpr int kRows = Pipeline<kKey>::kRows;
  static constexpr int kSweep = kRowProducerThreads / kKBlockWords;  // The rows copied at once,
  static constexpr int kWarpSweep = wave::kSize / kKBlockWords;      // and a warp's part of them.
  static constexpr int kLookups = ceil_div(kRows, kRowProducerThreads);
  static_assert(kSweep == 8, "a thread's words all have one swizzle");

  __device__ static unsigned thread() {
    return static_cast<unsigned>(block::thread()) % kRowProducerThreads;
  }
  __device__ const Matrix& b() const { return params_.desc.b; }
  __device__ const std::byte** sources() const { return block::shared(pipeline_.layout().sources); }

  // A warp looks up the rows that it gathers, so the two warps need no barrier between them.
  __device__ static int row_to_look_up(int i, unsigned thread) {
    const unsigned own = i * wave::kSize + thread % wave::kSize;
    return own / kWarpSweep * kSweep + thread / wave::kSize * kWarpSweep + own % kWarpSweep;
  }

  // Finds the tile's rows and scales in global memory. It reads only the schedule.
  __device__ void locate(const WorkTile& work) {
    const unsigned own = hopper::fresh_thread() % kRowProducerThreads;
    Route routes[kLookups];
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      const int row = row_to_look_up(i, own) < work.tile.rows ? row_to_look_up(i, own) : 0;
      routes[i] = route_of_a<kKey>(args_, params_, work.tile, row);
    }
    const View values = args_.rows(params_.a.values);
    const View scales = args_.rows(params_.a.scales);
    wave::sync();
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      const int row = row_to_look_up(i, own);
      if (row < kRows) sources()[row] = values.at(routes[i].token, routes[i].choice);
      const bool scaled = scaled_ && row < work.tile.rows;
      a_scales_[i] = scaled ? scales.at(routes[i].token, routes[i].choice) : nullptr;
    }
    if (scaled_ && b().format.scaled_along_row() && own < Pipeline<kKey>::kSpans) {
      const int row = scale_row(params_, work, own * Pipeline<kKey>::kSpanRows, kGroupColumns);
      const View blocks = args_.view(b().scales);
      b_scales_ = blocks.at<float>(work.tile.expert, row);
    }
    wave::sync();
  }

  // B's block scales are contiguous along k.
  __device__ void copy_scales(int k_block, int stage) {
    const auto copy = [&](int to, const void* from) {
      start_copy(pipeline_.scales(stage) + to, static_cast<const float*>(from), true);
    };
    TILEMOE_UNROLL
    for (int i = 0; i < kLookups; ++i) {
      if (a_scales_[i] != nullptr)
        copy(row_to_look_up(i, thread()), a_scales_[i] + k_block * a_scale_stride_);
    }
    if (b_scales_ != nullptr) copy(kRows + thread(), b_scales_ + k_block);
  }

  // Where the rows that this thread copies start, in words from A's first. Every instruction here
  // takes a clock from the consumers' promotion, so a whole group needs just three for each copy.
  struct Offsets {
    const Word* base;  // The thread's word of a row's first k-block.
    uint32_t words[kRows / kSweep];
  };

  __device__ Offsets offsets() const {
    const unsigned own = hopper::fresh_thread() % kRowProducerThreads;
    const std::byte* a = args_.rows(params_.a.values).at(0);
    Offsets offsets{reinterpret_cast<const Word*>(a) + own % kKBlockWords};
    TILEMOE_UNROLL
    for (int i = 0; i < kRows / kSweep; ++i)
      offsets.words[i] = (sources()[own / kKBlockWords + i * kSweep] - a) / sizeof(Word);
    return offsets;
  }

  // The epilogue drops the results for a group's rows past the tile's last. They are zeros all the
  // same, which draw less power, and at the power limit that is speed.
  __device__ void gather(const Offsets& offsets, int k_block, int stage, int rows) const {
    constexpr int kGroup = Pipeline<kKey>::kGroupRows;
    const int own_row = thread() / kKBlockWords;
    const int word = k_block * kKBlockWords + thread() % kKBlockWords;
    const bool whole = (k_block + 1) * kKBlockBytes <= params_.row_bytes;
    const bool inside = word * static_cast<int>(sizeof(Word)) < params_.row_bytes;
    const Word* from = offsets.base + k_block * kKBlockWords;
    const uint32_t to = shared_address(words(stage) + swizzled(own_row, thread() % kKBlockWords));
    TILEMOE_UNROLL
    for (int first = 0; first < kRows; first += kGroup) {
      const auto copy = [&](auto wanted) {
        TILEMOE_UNROLL
        for (int row = first; row < first + kGroup; row += kSweep) {
          hopper::gather_word(to + row * kKBlockBytes,
                              hopper::word_at(from, offsets.words[row / kSweep]), wanted(row));
        }
      };
      if (whole && first + kGroup <= rows) {
        copy([](int /*row*/) { return true; });
      } else if (first < rows) {
        copy([&](int row) { return inside && own_row + row < rows; });
      }
    }
    pipeline_.full(stage).arrive_after_copies();
  }

  __device__ void copy_by_bytes(const WorkTile& work, int k_block, int stage) const {
    UnalignedKBlock<kKey, kTransposed>(args_, params_, work, k_block)
        .copy(words(stage), 0, static_cast<int>(thread()), kRowProducerThreads);
    hopper::fence_async_proxy();
    pipeline_.full(stage).arrive_after_copies_and_stores();
  }

  __device__ static Word* words(int stage) {
    return reinterpret_cast<Word*>(Pipeline<kKey>::row(stage));
  }

  const KernelArgs args_;
  const GemmParams& params_;
  const Pipeline<kKey>& pipeline_;
  const bool aligned_;
  const RowBoxes<kKey> boxes_;
  const bool scaled_ =
      config_of(kKey).takes_scaled && uniform(params_.desc.a.scale_block.rows) != 0;
  const int64_t a_scale_stride_ = uniform(args_.view(params_.a.scales).strides.column);

  // The scales that this thread copies for the current work tile, at its first k-block.
  const std::byte* a_scales_[kLookups] = {};
  const float* b_scales_ = nullptr;
};

}  // namespace tilemoe::gemm
