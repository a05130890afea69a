// What the portable kernels share: the loop over work tiles, and the way from accumulators in
// registers to the epilogue.
#pragma once

#include "op_kernel/gemm/accumulator_swizzle.h"
#include "op_kernel/gemm/epilogue.h"

namespace tilemoe::gemm {

// It reads nothing before its PDL wait, whatever params.prefetch allows.
template <class Compute>
__attribute__((always_inline)) __device__ inline void for_each_work_tile(const Arguments& arguments,
                                                                         const Tiling& tiling,
                                                                         const Context& context,
                                                                         Compute compute) {
  const KernelArgs args(arguments, tiling.schedule, context);
  grid::await_previous();
  args.write_route_weights(block::threads());
  const TileScheduler scheduler(args, tiling.gemm);
  for (const int index : Stride<int>{block::index(), scheduler.count(), block::count()}) {
    const WorkTile work = scheduler.at(
        kAbilities.xcds ? gathered_by_xcd(index, scheduler.count(), tiling.xcds) : index);
    if (work.tile.rows > 0) compute(work);
  }
}

template <int32_t kKey>
using SwizzleOf = AccumulatorSwizzle<config_of(kKey).tile.b_rows>;

// Puts a run of accumulators, from a B row on, in one of the 16 rows at `to`.
template <int32_t kKey>
__device__ void stage_run(float* to, int row, int b_row, const matrix::Run& run) {
  constexpr int kPitch = config_of(kKey).tile.b_rows;
  *reinterpret_cast<matrix::Run*>(to + row * kPitch + SwizzleOf<kKey>::place_of(row, b_row)) = run;
}

// In each pass every wave puts 16 rows of accumulators where the pipeline's stages were, by
// `to_shared(acc[0], to)`, and the block runs the epilogue on them.
template <int32_t kKey, int kM, int kN, class ToShared>
__device__ void store_accumulators(matrix::Accumulators<float> (&acc)[kM][kN], ToShared to_shared,
                                   const Epilogue& epilogue, const GemmParams& params, int rows) {
  constexpr int kPitch = config_of(kKey).tile.b_rows;
  constexpr int kBands = config_of(kKey).tile.rows / (kM * matrix::kRows);
  static_assert(kBands * matrix::kRows * kPitch * sizeof(float) == config_of(kKey).pass_bytes());

  auto* staged = static_cast<float*>(block::shared_base());
  const int vector_bits = lowest_bit(static_cast<uint32_t>(params.tile_columns / kVector));
  for (const int pass : one_by_one(least(kM, ceil_div(rows, matrix::kRows)))) {
    to_shared(acc[0], staged + wave::index() % kBands * matrix::kRows * kPitch);
    // The next rows move up, since indexing registers by the pass would put them in memory.
    TILEMOE_UNROLL
    for (int i = kN; i < kM * kN; ++i) acc[i / kN - 1][i % kN] = acc[i / kN][i % kN];
    block::sync();
    for (const int i : block::by_thread(kBands * matrix::kRows << vector_bits)) {
      const unsigned line = i >> vector_bits;
      const int row = (line / matrix::kRows * kM + pass) * matrix::kRows + line % matrix::kRows;
      epilogue.store(staged + line * kPitch, row, i - (line << vector_bits), SwizzleOf<kKey>());
    }
    block::sync();
  }
}

}  // namespace tilemoe::gemm
