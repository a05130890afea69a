// The grouped GEMM with a packed B, on any platform's MMA. There is one kernel for each tile shape
// and dtype, with a mainloop for each format. A wave has one panel of B and all the tile's rows.
//
// As in gemm_portable.hip, an accumulator runs along k in one order under both keys.
#include "op_kernel/gemm/portable/kernel.h"
#include "op_kernel/gemm/portable/mainloop_packed.h"
#include "op_kernel/gemm/register.h"

namespace tilemoe::gemm {
namespace {

// Which of the tile's B rows a row of the wave's panel is.
__device__ int b_row_in_tile(const GemmParams& params, int row) {
  if (params.desc.gate != Gate::kInterleaved) return wave::index() * kPanelRows + row;
  return row % 2 * params.tile_columns + (wave::index() * kPanelRows + row) / 2;
}

// One wave's accumulators.
template <int32_t kKey, class T>
class PanelTile {
 public:
  template <class Dequantizer>
  __device__ void accumulate(PackedMainloop<kKey>& mainloop, const Dequantizer& dequantizer,
                             ScalePart part, int rows) {
    mainloop.run(dequantizer, part,
                 [&](const Word* stage, const PanelFragments& b) { add(stage, b, rows); });
  }

  __device__ void store(const Epilogue& epilogue, const GemmParams& params, int rows) {
    store_accumulators<kKey>(
        acc_, [&](const Row& acc, float* to) { to_shared(params, acc, to); }, epilogue, params,
        rows);
  }

 private:
  static constexpr int kM = config_of(kKey).tile.rows / matrix::kRows;
  static constexpr int kMAtOnce = config_of(kKey).row_step() / matrix::kRows;
  using Row = matrix::Accumulators<float>[PanelFragments::kTiles];

  // The MMAs stop after the tile's last row.
  __device__ void add(const Word* stage, const PanelFragments& b, int rows) {
    TILEMOE_UNROLL
    for (int first = 0; first < kM; first += kMAtOnce) {
      if (first > 0 && first * matrix::kRows >= rows) break;
      TILEMOE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Word a[kMAtOnce];
        load_fragments<matrix::Side::kA>(a, stage + first * matrix::kRows * kKBlockWords,
                                         step * matrix::kWords);
        matrix::mma<T>(reinterpret_cast<Row(&)[kMAtOnce]>(acc_[first]), a, b.words[step]);
      }
    }
  }

  // A lane's accumulators come in eights: four of even rows of the panel, and then those of the odd
  // rows after them. They are a run of gates and one of ups, or else must be merged.
  __device__ static void to_shared(const GemmParams& params, const Row& acc, float* to) {
    const bool interleaved = params.desc.gate == Gate::kInterleaved;
    int lane = wave::lane();
    keep_rolled(lane);  // Or the places would stay in registers through the mainloop.
    TILEMOE_UNROLL
    for (int i = 0; i < 4 * PanelFragments::kPairsPerLane; i += matrix::kRun) {
      const auto value = [&](int pair, int odd) {
        const int at = i / 4 * 8 + i % 4 + pair + 4 * odd;
        return acc[at / matrix::kAccumulators].values[at % matrix::kAccumulators];
      };
      const auto [row, column] = matrix::accumulator_at(lane, i % 4);
      const int first = 2 * (i / 4 * PanelFragments::kPairsAtOnce + column);
      TILEMOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        matrix::Run run;
        TILEMOE_UNROLL
        for (int j = 0; j < matrix::kRun; ++j) {
          const float parted = value(j, half);
          const float merged = value((half * matrix::kRun + j) / 2, j % 2);
          run.values[j] = interleaved ? parted : merged;
        }
        const int panel_row = first + half * (interleaved ? 1 : matrix::kRun);
        stage_run<kKey>(to, row, b_row_in_tile(params, panel_row), run);
      }
    }
  }

  Row acc_[kM]{};
};

// It is too large for nvcc to inline by itself, and a call would put its arguments in memory.
template <int32_t kKey, class T>
__attribute__((always_inline)) __device__ inline void compute_packed(const Arguments& arguments,
                                                                     const Tiling& tiling,
                                                                     const Context& context,
                                                                     const WorkTile& work) {
  const KernelArgs args(arguments, tiling.schedule, context);
  const GemmParams& params = tiling.gemm;
  constexpr TileShape kTile = config_of(kKey).tile;
  PackedMainloop<kKey> mainloop(args, params, tiling.shared, work);
  const float factor = mainloop.factor(params.desc, wave::lane() % kPanelRows);
  EpilogueParams epilogue_params(args, params, tiling.shared, kTile);
  epilogue_params.make_affine();
  epilogue_params.load(args, params, work, block::thread(),
                       SwizzleOf<kKey>::place_of(0, block::thread()));
  block::sync();
  const int b_row = b_row_in_tile(params, wave::lane() % kPanelRows);
  float& kept_factor = epilogue_params.factors()[SwizzleOf<kKey>::place_of(0, b_row)];
  PanelTile<kKey, T> tile;
  with_dequantizer<T>(params.desc.packing, [&](const auto& dequantizer) {
    if (wave::lane() < kPanelRows) kept_factor = factor * dequantizer.unit();
    const bool parted = dequantizer.kRoundsScales && params.desc.parts_scales();
    for (ScalePart part = parted ? ScalePart::kHigh : ScalePart::kWhole;; part = ScalePart::kLow) {
      tile.accumulate(mainloop, dequantizer, part, work.tile.rows);
      if (part != ScalePart::kHigh) break;
    }
  });
  grid::admit_next();
  tile.store(Epilogue(reread(params), epilogue_params, work.column), params, work.tile.rows);
}

template <int32_t kKey, class T>
TILEMOE_KERNEL(config_of(kKey).waves() * wave::kSize * config_of(kKey).min_blocks)
void gemm_portable_packed(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
                          TILEMOE_IN Context context) {
  for_each_work_tile(arguments, tiling, context,
                     [&](const WorkTile& work) __attribute__((always_inline)) {
                       compute_packed<kKey, T>(arguments, reread(tiling), context, work);
                     });
}

template <int32_t kKey>
RegisterForKey register_packed_key() {
  return {kKey,
          {{kGemmBf16, kernel_entry<gemm_portable_packed<kKey, BFloat16>>()},
           {kGemmFp16, kernel_entry<gemm_portable_packed<kKey, Half>>()}}};
}

const RegisterForKey kPortablePackedKernels[] = {register_packed_key<kPackedNarrow>(),
                                                 register_packed_key<kPackedWide>()};

}  // namespace
}  // namespace tilemoe::gemm
