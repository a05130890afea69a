// How a weight gradient's tile gets from the consumers' accumulators to global memory.
//
// A consumer calls begin() for each tile, beside() after it has started each whole k-block's
// wgmmas, and end() with the sums, which mean nothing without routes. finish() follows the last
// tile.
#pragma once

#include "op_kernel/gemm/sm90/deferred_rows.h"
#include "op_kernel/gemm/sm90/gradient_pipeline.h"
#include "op_kernel/platform/bulk_store.h"

namespace tilemoe::gemm {

using GradientSums = float[2][WideLayout::kAccumulators];

// A D in 16 bits waits in registers, and leaves box by box beside the next tile's k-blocks.
//
// A warpgroup has room for two boxes, and fills one while TMA reads the other. All must fit in the
// time of the other warpgroup's wgmmas. So its warps fill a box in one step, and the first of them
// sends it in the next, when none has to wait for another.
template <class T>
class StoredRows : GradientPipeline {
 public:
  __device__ explicit StoredRows(const GradientPipeline& pipeline) : GradientPipeline(pipeline) {
    if (sends_ && aligned_) write_map();
  }

  __device__ void begin(int /*tile*/, int k_blocks) {
    k_blocks_ = k_blocks;
    if (k_blocks == 0) [[unlikely]]
      flush();
  }

  __device__ void beside(int k_block) {
    while (step_ * k_blocks_ < (k_block + 1) * kSteps) step();
  }

  __device__ void end(int tile, const GradientSums& sums, bool has_routes) {
    TILEMOE_UNROLL
    for (int i = 0; i < WideLayout::kAccumulators; ++i) {
      const float* pair = &sums[i / 32][i % 32 * 2];
      rows_[i / 16].fragments[i / 4 % 4].parts[i % 4] = pack_pair<T>(pair[0], pair[1]);
    }
    has_sums_ = has_routes;
    pending_ = tile;
    step_ = 0;
  }

  __device__ void finish() {
    flush();
    hopper::await_tma_stores();
  }

 private:
  static constexpr int kSide = hopper::kBoxSide;
  static constexpr int kBoxes = GradientStages::kBRows / kSide;
  static constexpr int kSteps = 2 * kBoxes;
  static constexpr int kBoxBytes = kSide * hopper::kRowBytes;
  static_assert(4 * kBoxBytes + kTensorMapBytes <= kStagedBytes);

  __device__ uint32_t d_rows() const { return desc().transposed ? desc().n : desc().m; }
  __device__ uint32_t d_columns() const { return desc().transposed ? desc().m : desc().n; }
  __device__ std::byte* own_box(int turn) const { return boxes_ + turn * kBoxBytes; }

  // Each warpgroup has its own map, and builds it in the box that it fills second.
  __device__ void write_map() const {
    const View d = args_.view(desc().d);
    hopper::write_tensor_map<hopper::Swizzle::k128, 3>(
        map_, own_box(1), 0, d.data,
        {{2 * d_columns(), hopper::kRowBytes},
         {d_rows(), kSide, static_cast<uint64_t>(d.strides.inner)},
         {static_cast<uint32_t>(args_.experts()), 1, static_cast<uint64_t>(d.strides.outer)}});
  }

  __device__ void flush() {
    while (step_ < kSteps) step();
  }

  __device__ void step() {
    const int box = step_ >> 1;
    const int turn = box & 1;
    if ((step_++ & 1) == 0) {
      freed(warpgroup_).wait(turn ^ 1);
      fill(own_box(turn), box);
      GradientStages::arrive_as_warp(filled(warpgroup_));
    } else if (sends_) {
      if (box == 0) tile_ = tile_at(pending_);
      filled(warpgroup_).wait(turn);
      hopper::await_tma_stores();
      send(own_box(turn), tile_.row + warpgroup_ * kSide, tile_.column + box * kSide);
      GradientStages::arrive_as_warp(freed(warpgroup_));
    }
  }

  __device__ void send(const std::byte* box, int in_a, int in_b) const {
    const int row = desc().transposed ? in_b : in_a;
    const int column = desc().transposed ? in_a : in_b;
    hopper::fence_async_proxy();
    if (!aligned_) [[unlikely]] {
      copy_out(box, row, column);
    } else if (hopper::elected()) {
      hopper::tma_store(map_, {2 * column, row, tile_.expert}, box);
    }
  }

  // Registers cannot be indexed, so each of the tile's boxes has code of its own.
  __device__ void fill(std::byte* to, int box) const {
    const auto store = [&](const hopper::BoxRows& rows) {
      desc().transposed ? hopper::store_rows<true>(to, rows) : hopper::store_rows<false>(to, rows);
    };
    static_assert(kBoxes == 4);
    switch (has_sums_ ? box : kBoxes) {
      case 0:
        return store(rows_[0]);
      case 1:
        return store(rows_[1]);
      case 2:
        return store(rows_[2]);
      case 3:
        return store(rows_[3]);
      default:
        return store({});
    }
  }

  __device__ void copy_out(const std::byte* box, uint32_t top, uint32_t left) const {
    const View d = args_.view(desc().d);
    const int lane = hopper::fresh_thread() % wave::kSize;
    for (const unsigned i : Stride<int>{lane, kSide * kSide, wave::kSize}) {
      const unsigned row = i / kSide;
      const unsigned column = i % kSide;
      if (top + row >= d_rows() || left + column >= d_columns()) continue;
      const unsigned at = swizzled(row, column / kVector) * kVector + column % kVector;
      d.at<T>(tile_.expert, top + row)[left + column] = reinterpret_cast<const T*>(box)[at];
    }
  }

  const int warpgroup_ = uniform(block::thread() / hopper::kWarpgroupThreads);
  const bool sends_ = uniform(block::thread()) % hopper::kWarpgroupThreads == 0;
  const bool aligned_ =
      uniform(static_cast<uint32_t>(args_.view(desc().d).alignment())) % sizeof(Word) == 0;
  std::byte* const map_ = uniform(map(kMapOfD + warpgroup_));
  std::byte* const boxes_ = uniform(staging() + 2 * warpgroup_ * kBoxBytes);
  int k_blocks_ = 0;  // Of the tile that is being computed.

  // Of the one before, which is in registers.
  int pending_ = 0;      // Its number,
  GradientTile tile_{};  // and for the warp that sends, its place.
  int step_ = kSteps;
  bool has_sums_ = false;
  hopper::BoxRows rows_[kBoxes] = {};
};

// A D in float32, to which the sums are added. It is fetched into L2 while they are computed.
//
// A lane's accumulators are pairs of columns, so its warp first turns them into whole rows in
// shared memory.
class AddedRows : GradientPipeline {
 public:
  __device__ explicit AddedRows(const GradientPipeline& pipeline) : GradientPipeline(pipeline) {}

  __device__ void begin(int tile, int k_blocks) {
    tile_ = tile_at(tile);
    k_blocks_ = k_blocks;
  }

  __device__ void beside(int k_block) const {
    const int part = k_block - greatest(k_blocks_ - kParts, 0);
    if (part < 0 || !aligned_) return;
    const Target from = target_of(part);
    for (const int row : one_by_one(least(from.rows, kStagedRows)))
      wave::prefetch(row_of(from, row), from.bytes);
  }

  __device__ void end(int /*tile*/, const GradientSums& sums, bool has_routes) const {
    if (!has_routes) return;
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
  static constexpr int kPairs = WideLayout::kAccumulators / 2;  // Of a lane, in one row.
  static_assert(kStagedRowBytes == wave::kSize * sizeof(Word), "a lane takes a word of a row");
  static constexpr int kParts = 4;  // By a lane's row, and by half of the columns.

  struct alignas(8) Pair {
    float values[2];
  };

  __device__ std::byte* staged(int row) const { return staged_ + row * kStagedPitch; }

  // Stores the lane's i-th pair of its row.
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

  __device__ Target target_of(int part) const {
    const int row = tile_.row + warp_ * matrix::kRows + part / 2 * kStagedRows;
    const int first = tile_.column + part % 2 * WideLayout::kHalf;
    const int bytes = least<int>((desc().n - first) * sizeof(float), kStagedRowBytes);
    return {d_.at(tile_.expert, row) + first * sizeof(float), bytes > 0 ? desc().m - row : 0,
            bytes};
  }

  __device__ std::byte* row_of(const Target& target, int row) const {
    return as_global(target.first + row * d_.strides.inner);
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

  const View d_ = args_.view(desc().d);
  const bool aligned_ = uniform(static_cast<uint32_t>(d_.alignment())) % sizeof(Word) == 0;
  const int warp_ = uniform(wave::index());
  std::byte* const staged_ = staging() + warp_ * kStagedRows * kStagedPitch;
  GradientTile tile_{};
  int k_blocks_ = 0;
};

}  // namespace tilemoe::gemm
