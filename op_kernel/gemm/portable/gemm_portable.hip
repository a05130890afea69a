// The grouped GEMM on any platform's MMA: mma.sync, MFMA or the twin's. There is one kernel for
// each tile shape and major of B; dtypes and the epilogue's options are chosen at run time.
//
// An accumulator runs along k in one order, whatever the tile's shape and whichever rows share it.
// So a row's bits do not depend on the batch.
#include "op_kernel/gemm/portable/kernel.h"
#include "op_kernel/gemm/portable/mainloop_async.h"
#include "op_kernel/gemm/portable/mainloop_buffered.h"
#include "op_kernel/gemm/portable/mainloop_transposed.h"
#include "op_kernel/gemm/register.h"

namespace tilemoe::gemm {
namespace {

template <int32_t kKey>
using KMajorMainloop =
    std::conditional_t<kAbilities.async_copies, AsyncMainloop<kKey>, BufferedMainloop<kKey>>;

// One wave's accumulators: kM × kN MMA tiles of the block's tile.
template <int32_t kKey, class Mainloop>
class WaveTile {
 public:
  // Each dtype has a mainloop of its own. With the choice inside one loop, the compiler would copy
  // the accumulators between registers.
  __device__ void accumulate(Mainloop& mainloop, const GemmDesc& desc) {
    const Format& b = desc.b.format;
    constexpr bool kTakesScales = Mainloop::kTakesScales;
    if (b.dtype == DType::kBFloat16) {
      add_unscaled<BFloat16>(mainloop);
    } else if (!kTakesScales || b.dtype == DType::kFloat16) {
      add_unscaled<Half>(mainloop);
    } else if constexpr (kTakesScales) {
      with_eight_bit_type(b.dtype, [&, block_scales = b.scaled_along_row()](auto type) {
        using T = decltype(type);
        if constexpr (Float8<T>) {
          if (desc.has_small_blocks()) {
            mainloop.template run<true>(
                [&, columns = b.scale_block.columns](const KBlock& k_block) {
                  add_by_slices<T>(columns, k_block);
                });
            return;
          }
        }
        mainloop.template run<true>(
            [&](const KBlock& k_block) { add_scaled<T>(block_scales, k_block); });
      });
    }
  }

  __device__ void store(const Epilogue& epilogue, const GemmParams& params, int rows) {
    store_accumulators<kKey>(acc_, to_shared, epilogue, params, rows);
  }

 private:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kM = config_of(kKey).wave_tile.rows / matrix::kRows;
  static constexpr int kN = config_of(kKey).wave_tile.b_rows / matrix::kRows;
  static constexpr int kBands = kRows / (kM * matrix::kRows);  // Of waves that share rows of A.

  // Without scales there are registers for a second set of fragments.
  static constexpr bool kDoubleBuffered = !Mainloop::kTakesScales && Mainloop::kStagesB &&
                                          std::is_same_v<Mainloop, KMajorMainloop<kKey>>;

  template <class Accumulator>
  using Accumulators = matrix::Accumulators<Accumulator>[kM][kN];

  // The wave's first row of A, and its first B row.
  __device__ static int band() { return wave::index() % kBands; }
  __device__ static int row() { return band() * kM * matrix::kRows; }
  __device__ static int b_row() { return wave::index() / kBands * kN * matrix::kRows; }

  // The wave's operands for the k of one MMA, which is matrix::kWords words.
  struct Fragments {
    Word a[kM];
    Word b[kN];
  };

  __device__ static Fragments fragments_at(const Word* stage, int word) {
    Fragments fragments;
    load_fragments<matrix::Side::kA>(fragments.a, stage + row() * kKBlockWords, word);
    load_fragments<matrix::Side::kB>(fragments.b, stage + (kRows + b_row()) * kKBlockWords, word);
    return fragments;
  }

  __device__ static Fragments fragments_of(const KBlock& k_block, int word) {
    if constexpr (Mainloop::kStagesB) {
      return fragments_at(k_block.words, word);
    } else {
      Fragments fragments;
      load_fragments<matrix::Side::kA>(fragments.a, k_block.words, word);
      TILEMOE_UNROLL
      for (int n = 0; n < kN; ++n)
        fragments.b[n] = bit_cast<Word>(k_block.b[word / matrix::kWords * kN + n]);
      return fragments;
    }
  }

  // Calls `add(first_word)`. A B that is in registers can only be indexed in an unrolled loop.
  template <bool kUnrolled, class Add>
  __device__ static void for_each_step(Add add) {
    if constexpr (kUnrolled || !Mainloop::kStagesB) {
      TILEMOE_UNROLL
      for (int word = 0; word < kKBlockWords; word += matrix::kWords) add(word);
    } else {
      for (const int word : Stride<int>{0, kKBlockWords, matrix::kWords}) add(word);
    }
  }

  template <class T>
  __device__ static void mma(Accumulators<matrix::AccumulatorOf<T>>& acc, const KBlock& k_block) {
    if constexpr (matrix::kDoubleK<T>) {
      TILEMOE_UNROLL
      for (int word = 0; word < kKBlockWords; word += 2 * matrix::kWords) {
        const Fragments low = fragments_of(k_block, word);
        const Fragments high = fragments_of(k_block, word + matrix::kWords);
        matrix::mma_double_k<T>(acc, low.a, low.b, high.a, high.b);
      }
    } else {  // Fragments that are widened to 16 bits leave no registers for unrolling.
      for_each_step<matrix::kNative<T> || kM == 1>([&](int word) {
        const Fragments fragments = fragments_of(k_block, word);
        matrix::mma<T>(acc, fragments.a, fragments.b);
      });
    }
  }

  template <class T>
  __device__ void add_unscaled(Mainloop& mainloop) {
    if constexpr (kDoubleBuffered) {
      mainloop.run_double_buffered(fragments_at, [&](const Fragments& fragments, int half) {
        constexpr int kHalf = kM / 2;
        using HalfOfAcc = matrix::Accumulators<float>[kHalf][kN];
        matrix::mma<T>(reinterpret_cast<HalfOfAcc&>(acc_[half * kHalf]),
                       reinterpret_cast<const Word(&)[kHalf]>(fragments.a[half * kHalf]),
                       fragments.b);
      });
    } else {
      mainloop.template run<false>([&](const KBlock& k_block) { mma<T>(acc_, k_block); });
    }
  }

  // Each k-block has its own scales, so it gets accumulators of its own, which are then scaled and
  // promoted to float32. A wave's B rows all lie in one scale block.
  template <class T>
  __device__ void add_scaled(bool block_scales, const KBlock& k_block) {
    Accumulators<matrix::AccumulatorOf<T>> partial{};
    mma<T>(partial, k_block);
    const float scale = block_scales ? b_scale(k_block, 0, 0) : 1.0F;
    promote(partial, k_block, [&](int /*n*/) { return scale; });
  }

  // The same for scale blocks of so few columns that each step, or slice, needs its own promotion.
  // Where a step is two slices, each half of the wave holds one, and they take turns with zeros.
  template <class T>
  __device__ void add_by_slices(int block_columns, const KBlock& k_block) {
    constexpr int kSlicesPerStep = kScaleSlices / kSteps;
    const int turns = block_columns < kKBlockBytes / kSteps ? kSlicesPerStep : 1;
    const uint32_t own_turn = static_cast<uint32_t>(wave::lane() * turns) / wave::kSize;
    for_each_step<matrix::kNative<T> && kM == 1>([&](int word) {
      const Fragments fragments = fragments_of(k_block, word);
      TILEMOE_UNROLL
      for (int turn = 0; turn < kSlicesPerStep; ++turn) {
        if (turn == turns) break;
        const uint32_t mask = kSlicesPerStep == 1 ? ~0U : (own_turn ^ turn) - 1;
        Word b[kN];
        TILEMOE_UNROLL
        for (int i = 0; i < 4 * kN; ++i)
          b[i / 4].parts[i % 4] = fragments.b[i / 4].parts[i % 4] & mask;
        Accumulators<float> partial{};
        matrix::mma<T>(partial, fragments.a, b);
        // On Ada the compiler would load all scales ahead of the MMAs, and spill.
        if constexpr (kAbilities.async_copies) wave::sync();
        const int slice = word / matrix::kWords * kSlicesPerStep + turn;
        promote(partial, k_block, [&](int n) { return b_scale(k_block, n, slice); });
      }
    });
  }

  __device__ static float b_scale(const KBlock& k_block, int n, int slice) {
    static_assert(kBRowsPerScale == matrix::kRows);
    return k_block.scales[kRows + (b_row() / kBRowsPerScale + n) * kScaleSlices + slice];
  }

  template <class Accumulator, class BScale>
  __device__ void promote(const Accumulators<Accumulator>& partial, const KBlock& k_block,
                          BScale b_scale_of) {
    TILEMOE_UNROLL
    for (int m = 0; m < kM; ++m) {
      TILEMOE_UNROLL
      for (int i = 0; i < matrix::kAccumulators; ++i) {
        const float a_scale = k_block.scales[row() + m * matrix::kRows + matrix::row(i)];
        TILEMOE_UNROLL
        for (int n = 0; n < kN; ++n) {
          float& sum = acc_[m][n].values[i];
          sum = fmaf(static_cast<float>(partial[m][n].values[i]), a_scale * b_scale_of(n), sum);
        }
      }
    }
  }

  __device__ static void to_shared(const matrix::Accumulators<float> (&acc)[kN], float* to) {
    int lane = wave::lane();
    keep_rolled(lane);  // Or the places would stay in registers through the mainloop.
    TILEMOE_UNROLL
    for (int n = 0; n < kN; ++n) {
      TILEMOE_UNROLL
      for (int i = 0; i < matrix::kAccumulators; i += matrix::kRun) {
        const auto [row, column] = matrix::accumulator_at(lane, i);
        stage_run<kKey>(to, row, b_row() + n * matrix::kRows + column, matrix::run_from(acc[n], i));
      }
    }
  }

  Accumulators<float> acc_{};
};

template <int32_t kKey, class Mainloop>
__device__ void compute(const Arguments& arguments, const Tiling& tiling, const Context& context,
                        const WorkTile& work) {
  const KernelArgs args(arguments, tiling.schedule, context);
  const GemmParams& params = tiling.gemm;
  constexpr TileShape kTile = config_of(kKey).tile;
  Mainloop mainloop(args, params, tiling.shared, work);
  const EpilogueParams epilogue_params(args, params, tiling.shared, kTile);
  epilogue_params.load(args, params, work, block::thread(),
                       SwizzleOf<kKey>::place_of(0, block::thread()));
  block::sync();
  mainloop.prologue();
  WaveTile<kKey, Mainloop> tile;
  tile.accumulate(mainloop, params.desc);
  grid::admit_next();
  tile.store(Epilogue(reread(params), epilogue_params, work.column), params, work.tile.rows);
}

template <int32_t kKey, class Mainloop>
TILEMOE_KERNEL(config_of(kKey).waves() * wave::kSize * config_of(kKey).min_blocks)
void gemm_portable(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
                   TILEMOE_IN Context context) {
  for_each_work_tile(arguments, tiling, context, [&](const WorkTile& work) {
    compute<kKey, Mainloop>(arguments, reread(tiling), context, work);
  });
}

template <int32_t kKey>
RegisterForKey register_key() {
  return {kKey,
          {{kGemm, kernel_entry<gemm_portable<kKey, KMajorMainloop<kKey>>>()},
           {kGemmTransposed, kernel_entry<gemm_portable<kKey, TransposedMainloop<kKey>>>()}}};
}

const RegisterForKey kKernels[] = {register_key<kNarrow>(), register_key<kMedium>(),
                                   register_key<kWide>()};

}  // namespace
}  // namespace tilemoe::gemm
