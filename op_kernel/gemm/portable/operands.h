// What the portable mainloops start from: where a work tile's rows and scales lie in global
// memory.
#pragma once

#include "op_kernel/gemm/scheduler.h"
#include "op_kernel/gemm/stage.h"
#include "op_kernel/platform/matrix.h"

namespace tilemoe::gemm {

// A step is the k of one fragment.
inline constexpr int kSteps = kKBlockWords / matrix::kWords;

// A k-block that has arrived.
struct KBlock {
  const Word* words;    // Its stage, by swizzled(row, word). The B rows follow A's.
  const float* scales;  // Of each row of A, and then B's by kBRowsPerScale rows and by slice.
  const NativeWord* b;  // If B is not staged: this lane's fragments of it, by step and MMA tile.
};

// A step's fragments of the MMA tiles whose rows start at `rows` in a stage.
template <matrix::Side kSide, int kCount>
__device__ void load_fragments(Word (&fragments)[kCount], const Word* rows, int first_word) {
  TILEMOE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    fragments[i] = matrix::load<kSide>([&](int row, int word) {
      return rows + i * matrix::kRows * kKBlockWords + swizzled(row, first_word + word);
    });
  }
}

class TileOperands {
 protected:
  // A barrier must come between this and source().
  __device__ TileOperands(const KernelArgs& args, const GemmParams& params,
                          const SharedLayout& layout, const WorkTile& work, TileShape tile,
                          bool takes_scales)
      : layout_(layout),
        rows_(tile.rows),
        first_k_block_(first_k_block(params, work.split)),
        k_blocks_(first_k_block(params, work.split + 1) - first_k_block_),
        row_bytes_(params.row_bytes - first_k_block_ * kKBlockBytes),
        b_spread_(params.desc.shuffled ? kShuffledRows : 1) {
    const GemmDesc& desc = params.desc;
    const View a = args.rows(params.a.values);
    const View b = args.view(desc.b.values);
    const std::byte** sources = block::shared(layout.sources);
    aligned_ = (a.alignment() | b.alignment() | row_bytes_) % sizeof(Word) == 0;

    // Rows past the last get its address, so that copying needs no branch.
    const int thread = block::thread();
    const int skipped = first_k_block_ * kKBlockBytes;
    if (thread < tile.rows) {
      const Route route = args.route(work.tile, least(thread, work.tile.rows - 1));
      sources[thread] = a.at(route.token, route.choice) + skipped;
      if (const View scales = args.rows(params.a.scales); scales && takes_scales)
        scale_ = {scales.at(route.token, route.choice), scales.strides.column};
    }
    if (thread < tile.b_rows) {
      const int row = weight_row(params, work, thread);
      sources[tile.rows + thread] =
          weights_at(b, desc, work.tile.expert, row) + skipped * b_spread_;
    }
    if (takes_scales && desc.b.format.scaled_along_row() && thread >= tile.rows &&
        thread < tile.rows + tile.b_rows / kBRowsPerScale * kScaleSlices) {
      const View scales = args.view(desc.b.scales);
      const ScaleBlock& block = desc.b.format.scale_block;
      const int b_row = (thread - tile.rows) / kScaleSlices * kBRowsPerScale;
      const int column_bits = lowest_bit(static_cast<uint32_t>(block.columns));
      scale_ = {scales.at(work.tile.expert, scale_row(params, work, b_row, block.rows)) +
                    (slice_offset() >> column_bits) * scales.strides.column,
                (kKBlockBytes >> column_bits) * scales.strides.column};
    }
    scale_.next += first_k_block_ * scale_.stride;
  }

  // Rows are numbered as in a stage: A's, and then B's.
  __device__ unsigned spread(int row) const { return row < rows_ ? 1 : b_spread_; }

  __device__ const std::byte* source(int row, unsigned offset) const {
    return block::shared(layout_.sources)[row] + offset * spread(row);
  }

  // A thread stages the same word of each of its rows.
  __device__ static unsigned word() {
    return static_cast<unsigned>(block::thread()) % kKBlockWords;
  }

  // Where in a k-block the columns start whose scale this thread stages.
  __device__ int slice_offset() const {
    int thread = block::thread();
    keep_rolled(thread);  // Or the result would take a register that sm_100 does not have.
    return thread < rows_ ? 0 : (thread & (kScaleSlices - 1)) * kSliceBytes;
  }

  // A short last k-block has no scales for the slices past its end.
  __device__ bool has_scale(int k_block) const {
    return k_block * kKBlockBytes + slice_offset() < row_bytes_;
  }

  // The scales that this thread stages, one a k-block.
  struct ScaleCursor {
    const std::byte* next = nullptr;
    int64_t stride = 0;
  };

  const SharedLayout& layout_;
  const int rows_;
  const int first_k_block_;  // Of the work tile's split.
  const int k_blocks_;
  const int row_bytes_;      // From that k-block to the row's end.
  const unsigned b_spread_;  // Between the words of a B row in global memory, in words.
  bool aligned_;
  ScaleCursor scale_;

 private:
  __device__ static int first_k_block(const GemmParams& params, int split) {
    return split * params.k_blocks >> params.desc.split_bits;
  }
};

}  // namespace tilemoe::gemm
