// How a consumer warp's 16 rows of a weight gradient's tile get to global memory.
//
// A lane's accumulators are pairs of columns, so the warp first turns them into whole rows in
// shared memory. There is room for eight rows of 512 bytes: the first row of each lane, and then
// its second.
//
// A consumer calls begin() for each tile, beside() after it has started each k-block's wgmmas, and
// end() with the sums, which mean nothing if there was no k-block. finish() follows the last tile.
#pragma once

#include "op_kernel/gemm/sm90/deferred_rows.h"
#include "op_kernel/gemm/weight_gradient.h"
#include "op_kernel/platform/bulk_store.h"

namespace tilemoe::gemm {

using GradientSums = float[2][WideLayout::kAccumulators];

class StagedRows {
 protected:
  static constexpr int kPairs = WideLayout::kAccumulators / 2;  // Of a lane, in one row.
  static_assert(kStagedRowBytes == wave::kSize * sizeof(Word), "a lane takes a word of a row");

  __device__ StagedRows(const KernelArgs& args, const WeightGradientTiling& tiling)
      : desc_(tiling.desc),
        d_(args.view(desc_.d)),
        aligned_(uniform(static_cast<uint32_t>(d_.alignment())) % sizeof(Word) == 0),
        staged_(block::shared(tiling.staged) + warp_ * kStagedRows * kStagedPitch) {}

  __device__ std::byte* staged(int row) const { return staged_ + row * kStagedPitch; }

  // Stores the lane's i-th pair of its row.
  template <class Pair>
  __device__ void stage(int i, Pair pair) const {
    const auto lane = static_cast<unsigned>(wave::lane());
    reinterpret_cast<Pair*>(staged(lane / 4))[4 * i + lane % 4] = pair;
  }

  // Where the staged rows go in D.
  struct Target {
    std::byte* first;
    int rows;   // Those that D has, which may be more than are staged.
    int bytes;  // Of each.
  };

  // `second` says which of each lane's rows, and `column` counts within the tile.
  template <class T>
  __device__ Target target(const GradientTile& tile, int second, int column = 0) const {
    const int row = tile.row + warp_ * matrix::kRows + second * kStagedRows;
    const int first = tile.column + column;
    const int bytes = least<int>((desc_.n - first) * sizeof(T), kStagedRowBytes);
    return {d_.at(tile.expert, row) + first * sizeof(T), bytes > 0 ? desc_.m - row : 0, bytes};
  }

  __device__ std::byte* row_of(const Target& target, int row) const {
    return as_global(target.first + row * d_.strides.inner);
  }

  const WeightGradientDesc& desc_;
  const View d_;
  const bool aligned_;

 private:
  const int warp_ = uniform(wave::index());
  std::byte* const staged_;
};

// A D in 16 bits waits in registers, and leaves by TMA beside the next tile's first k-blocks.
template <class T>
class StoredRows : StagedRows {
 public:
  __device__ StoredRows(const KernelArgs& args, const WeightGradientTiling& tiling)
      : StagedRows(args, tiling) {}

  __device__ void begin(const GradientTile& tile, int k_blocks) {
    if (k_blocks < kSteps) [[unlikely]]
      flush();
    next_ = {tile, k_blocks > 0 ? Holds::kSums : Holds::kZeros};
  }

  __device__ void beside(int k_block) {
    if (pending_.holds == Holds::kNothing) return;
    if (k_block == 0) stage_rows(pairs_[0]);
    if (k_block == 3) stage_rows(pairs_[1]);
    if (k_block == 1 || k_block == 4) send(target<T>(pending_.tile, k_block / 4));
  }

  __device__ void end(const GradientSums& sums) {
    TILEMOE_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float* pair = &sums[i / kPairs][i % kPairs * 2];
      pairs_[i % 2][i / 2] = pack_pair<T>(pair[0], pair[1]);
    }
    pending_ = next_;
  }

  __device__ void finish() {
    flush();
    hopper::await_bulk_stores();
  }

 private:
  static constexpr int kSteps = 5;  // The third leaves TMA time to read the first rows.

  enum class Holds { kNothing, kZeros, kSums };

  struct Pending {
    GradientTile tile;
    Holds holds;
  };

  __device__ void flush() {
    for (const int step : one_by_one(kSteps)) beside(step);
    pending_.holds = Holds::kNothing;
  }

  __device__ void stage_rows(const uint32_t (&pairs)[kPairs]) const {
    hopper::await_bulk_stores();
    wave::sync();
    if (pending_.holds == Holds::kZeros) [[unlikely]] {
      for (const int i : one_by_one(kPairs)) stage(i, 0U);
      return;
    }
    TILEMOE_UNROLL
    for (int i = 0; i < kPairs; ++i) stage(i, pairs[i]);
  }

  __device__ void send(const Target& to) const {
    hopper::fence_async_proxy();
    wave::sync();
    if (!aligned_) [[unlikely]] {
      const int at = wave::lane() * static_cast<int>(sizeof(Word));
      for (const int row : one_by_one(at < to.bytes ? least(to.rows, kStagedRows) : 0)) {
        write_word(reinterpret_cast<uint16_t*>(row_of(to, row) + at), kVector,
                   *reinterpret_cast<const Word*>(staged(row) + at));
      }
    } else if (hopper::elected()) {
      TILEMOE_UNROLL
      for (int row = 0; row < kStagedRows; ++row) {
        if (row < to.rows) hopper::bulk_store(row_of(to, row), staged(row), to.bytes);
      }
      hopper::commit_bulk_stores();
    }
    wave::sync();
  }

  Pending pending_{};
  Pending next_{};
  uint32_t pairs_[2][kPairs] = {};
};

// A D in float32, to which the sums are added. It is fetched into L2 while they are computed.
class AddedRows : StagedRows {
 public:
  __device__ AddedRows(const KernelArgs& args, const WeightGradientTiling& tiling)
      : StagedRows(args, tiling) {}

  __device__ void begin(const GradientTile& tile, int k_blocks) {
    tile_ = tile;
    k_blocks_ = k_blocks;
  }

  __device__ void beside(int k_block) const {
    const int part = k_block - greatest(k_blocks_ - kParts, 0);
    if (part < 0 || !aligned_) return;
    const Target from = target_of(part);
    for (const int row : one_by_one(least(from.rows, kStagedRows)))
      wave::prefetch(row_of(from, row), from.bytes);
  }

  __device__ void end(const GradientSums& sums) const {
    if (k_blocks_ == 0) return;
    TILEMOE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      wave::sync();
      TILEMOE_UNROLL
      for (int i = 0; i < kPairs / 2; ++i) {
        const float* pair = &sums[part % 2][4 * i + part / 2 * 2];
        stage(i, Pair{{pair[0], pair[1]}});
      }
      wave::sync();
      const Target to = target_of(part);
      aligned_&& to.rows >= kStagedRows ? add_words(to) : add_elements(to);
    }
  }

  __device__ void finish() const {}

 private:
  static constexpr int kParts = 4;  // By a lane's row, and by half of the columns.

  struct alignas(8) Pair {
    float values[2];
  };

  __device__ Target target_of(int part) const {
    return target<float>(tile_, part / 2, part % 2 * WideLayout::kHalf);
  }

  __device__ void add_words(const Target& to) const {
    const int at = wave::lane() * static_cast<int>(sizeof(Word));
    if (at >= to.bytes) return;
    Word old[kStagedRows];
    TILEMOE_UNROLL
    for (int row = 0; row < kStagedRows; ++row)
      old[row] = load_once(reinterpret_cast<const Word*>(row_of(to, row) + at));
    TILEMOE_UNROLL
    for (int row = 0; row < kStagedRows; ++row) {
      auto sum = Floats<float>::unpack(old[row]);
      sum.add_scaled(1, Floats<float>::unpack(*reinterpret_cast<const Word*>(staged(row) + at)));
      store_once(reinterpret_cast<Word*>(row_of(to, row) + at), sum.pack());
    }
  }

  __device__ void add_elements(const Target& to) const {
    for (const int row : one_by_one(least(to.rows, kStagedRows))) {
      for (const int i : wave::by_lane(to.bytes / static_cast<int>(sizeof(float))))
        reinterpret_cast<float*>(row_of(to, row))[i] += reinterpret_cast<float*>(staged(row))[i];
    }
  }

  GradientTile tile_{};
  int k_blocks_ = 0;
};

}  // namespace tilemoe::gemm
