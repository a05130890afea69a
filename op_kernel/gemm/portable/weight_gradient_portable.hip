// The weight gradient's GEMM on any platform's MMA.
//
// Its k runs across rows in memory, so a thread prefetches the same word of eight routes into
// registers, and transposes that block on its way to an ordinary k-major stage. The k-block that is
// short comes first, so the steady loop has no branch around a load and no masks.
#include "op_kernel/gemm/accumulator_swizzle.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/portable/operands.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/weight_gradient.h"

namespace tilemoe::gemm {
namespace {

class GradientMainloop {
 public:
  static constexpr int kSide = kPortableWeightGradient.rows;

  __device__ GradientMainloop(const KernelArgs& args, const WeightGradientTiling& tiling,
                              const GradientTile& tile, const RowTile& routes)
      : args_(args), tiling_(tiling), routes_(routes) {
    const WeightGradientDesc& desc = tiling.desc;
    const int column = (stages_b() ? tile.column : tile.row) + stage_row() % kSide;
    bytes_left_ = ((stages_b() ? desc.n : desc.m) - column) * kElement;
    offset_ = bytes_left_ > 0 ? column * kElement : 0;  // Results past the end are dropped.
    const uint64_t alignment = args.view(desc.a).alignment() | args.view(desc.b).alignment();
    aligned_ = (alignment | (desc.m | desc.n) * kElement) % sizeof(Word) == 0;
  }

  // All threads call `use(stage)` for each k-block. A stage has A's columns and then B's as rows.
  template <class Use>
  __device__ void run(Use use) {
    for (const int located : Stride<int>{0, routes_.rows, kLocatedRoutes}) {
      const int count = least(routes_.rows - located, kLocatedRoutes);
      locate(located, count);
      for (int next = 0; next < count; keep_rolled(next)) {
        const int ragged = (count - next - 1) % kKBlockRoutes + 1;
        Held held = load_ragged(next, ragged);
        for (next += ragged; aligned_ && next < count; keep_rolled(next += kKBlockRoutes)) {
          store(held);
          load(held, next);
          matrix::keep_order();
          consume(use);
          matrix::keep_order();
        }
        store(held);
        consume(use);
      }
    }
    block::sync();
  }

 private:
  static constexpr int kElement = sizeof(uint16_t);
  static constexpr int kBlock = sizeof(Word) / kElement;
  static_assert(kPortableWeightGradient.columns == kSide &&
                kPortableWeightGradient.threads == 2 * kSide / kBlock * kKBlockWords);

  // The thread's word of every eighth route. A and B agree on that order of k, which is enough.
  struct Held {
    NativeWord words[kBlock];
  };

  // The thread fills this word of eight rows of a stage, from stage_row() on.
  __device__ static unsigned word() {
    return static_cast<unsigned>(block::thread()) % kKBlockWords;
  }
  __device__ static int stage_row() {
    return static_cast<unsigned>(block::thread()) / kKBlockWords * kBlock;
  }
  __device__ static bool stages_b() { return stage_row() >= kSide; }

  // The last k-block's barrier has shown that nobody still reads the addresses before these.
  __device__ void locate(int first, int count) const {
    const std::byte** sources = block::shared(tiling_.sources);
    const View a = args_.view(tiling_.desc.a);
    const View b = args_.view(tiling_.desc.b);
    for (const int i : block::by_thread(count)) {
      const Route route = args_.route(routes_, first + i);
      sources[i] = a.at(route.token, route.choice);
      sources[kLocatedRoutes + i] = b.at(route.token, route.choice);
    }
    block::sync();
  }

  __device__ const std::byte* source(int first, int i) const {
    const std::byte** own = block::shared(tiling_.sources) + stage_row() / kSide * kLocatedRoutes;
    return as_global(own[first + i * kKBlockWords + word()]) + offset_;
  }

  __device__ void load(Held& held, int first) const {
    TILEMOE_UNROLL
    for (int i = 0; i < kBlock; ++i)
      held.words[i] = *reinterpret_cast<const NativeWord*>(source(first, i));
  }

  // `count` routes, and zeros after them. Rows that are not aligned are read a byte at a time.
  __device__ Held load_ragged(int first, int count) const {
    Held held{};
    TILEMOE_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      if (i * kKBlockWords + static_cast<int>(word()) >= count) continue;
      const std::byte* from = source(first, i);
      held.words[i] = aligned_ ? *reinterpret_cast<const NativeWord*>(from)
                               : bit_cast<NativeWord>(read_bytes(from, bytes_left_));
    }
    return held;
  }

  __device__ Word* stage() const {
    return static_cast<Word*>(block::shared_base()) + stage_ * 2 * kSide * kKBlockWords;
  }

  __device__ void store(const Held& held) const {
    Word* rows = stage() + stage_row() * kKBlockWords;
    transpose_block(held.words,
                    [&](int row, const Word& own) { rows[swizzled(row, word())] = own; });
  }

  // After this the thread may store the next k-block. Of two stages, the other has been free since
  // the barrier.
  template <class Use>
  __device__ void consume(Use use) {
    block::sync();
    use(stage());
    if (tiling_.stages == 1) block::sync();
    stage_ = tiling_.stages - 1 - stage_;
  }

  const KernelArgs& args_;
  const WeightGradientTiling& tiling_;
  const RowTile routes_;
  int bytes_left_;   // In a row, from the thread's word on.
  unsigned offset_;  // Of that word.
  bool aligned_;
  int stage_ = 0;
};

// One wave's accumulators: kM × kN MMA tiles of the block's tile.
class GradientWaveTile {
 public:
  template <class T>
  __device__ void accumulate(GradientMainloop& mainloop) {
    mainloop.run([&](const Word* stage) {
      TILEMOE_UNROLL
      for (int word = 0; word < kKBlockWords; word += matrix::kWords) {
        Word a[kM];
        Word b[kN];
        load_fragments<matrix::Side::kA>(a, stage + row() * kKBlockWords, word);
        load_fragments<matrix::Side::kB>(b, stage + (kSide + column()) * kKBlockWords, word);
        matrix::mma<T>(acc_, a, b);
      }
    });
  }

  // Sixteen rows at a time go through the wave's share of the first stage, to become vectors.
  __device__ void store(const KernelArgs& args, const WeightGradientDesc& desc,
                        const GradientTile& tile) {
    constexpr int kVectors = kColumns / kVector;
    float* staged =
        static_cast<float*>(block::shared_base()) + wave::index() * matrix::kRows * kColumns;
    const View d = args.view(desc.d);
    const int first_row = tile.row + row();
    for (const int pass : one_by_one(least(kM, ceil_div(desc.m - first_row, matrix::kRows)))) {
      stage_first_rows(staged);
      wave::sync();
      for (const int i : wave::by_lane(matrix::kRows * kVectors)) {
        const int line = i / kVectors;
        const int at_row = first_row + pass * matrix::kRows + line;
        const int at_column = tile.column + column() + i % kVectors * kVector;
        if (at_row >= desc.m || at_column >= desc.n) continue;
        const auto half = [&](int which) {
          return *reinterpret_cast<const Word*>(staged + line * kColumns +
                                                Swizzle()(line, i % kVectors, which));
        };
        auto sums = bit_cast<Float32x8>(Stored<float>{{half(0), half(1)}});
        std::byte* to = d.at(tile.expert, at_row);
        if (desc.accumulates) sums.add_scaled(1, read_as<float>(to, at_column, desc.n));
        write_floats(d.dtype, to, at_column, desc.n, sums);
      }
      wave::sync();
    }
    block::sync();
  }

 private:
  static constexpr int kSide = GradientMainloop::kSide;
  static constexpr int kColumns = 64;
  static constexpr int kBands = kPortableWeightGradient.threads / wave::kSize / (kSide / kColumns);
  static constexpr int kM = kSide / kBands / matrix::kRows;
  static constexpr int kN = kColumns / matrix::kRows;
  using Swizzle = AccumulatorSwizzle<kColumns>;

  __device__ static int row() { return wave::index() % kBands * kM * matrix::kRows; }
  __device__ static int column() { return wave::index() / kBands * kColumns; }

  // The next rows then move up, since indexing registers by the pass would put them in memory.
  __device__ void stage_first_rows(float* to) {
    int lane = wave::lane();
    keep_rolled(lane);  // Or the places would stay in registers through the mainloop.
    TILEMOE_UNROLL
    for (int i = 0; i < kN * matrix::kAccumulators; i += matrix::kRun) {
      const int n = i / matrix::kAccumulators;
      const matrix::Cell cell = matrix::accumulator_at(lane, i % matrix::kAccumulators);
      const unsigned place = Swizzle::place_of(cell.row, n * matrix::kRows + cell.column);
      *reinterpret_cast<matrix::Run*>(to + cell.row * kColumns + place) =
          matrix::run_from(acc_[0][n], i % matrix::kAccumulators);
    }
    TILEMOE_UNROLL
    for (int i = kN; i < kM * kN; ++i) acc_[i / kN - 1][i % kN] = acc_[i / kN][i % kN];
  }

  matrix::Accumulators<float> acc_[kM][kN]{};
};

TILEMOE_KERNEL(kPortableWeightGradient.threads)
void weight_gradient_portable(TILEMOE_IN Arguments arguments, TILEMOE_IN WeightGradientTiling given,
                              TILEMOE_IN Context context) {
  grid::take_turn();
  const int tiles = gradient_tiles(given);
  for (const int index : Stride<int>{block::index(), tiles, block::count()}) {
    const WeightGradientTiling& tiling = reread(given);
    const KernelArgs args(arguments, tiling.schedule, context);
    const GradientTile tile =
        gradient_tile(tiling, kPortableWeightGradient,
                      kAbilities.xcds ? gathered_by_xcd(index, tiles, tiling.xcds) : index);
    const RowTile routes = args.routes_of(tile.expert);
    if (routes.rows == 0 && tiling.desc.accumulates) continue;
    GradientMainloop mainloop(args, tiling, tile, routes);
    GradientWaveTile sums;
    tiling.desc.a.dtype == DType::kFloat16 ? sums.accumulate<Half>(mainloop)
                                           : sums.accumulate<BFloat16>(mainloop);
    sums.store(args, tiling.desc, tile);
  }
}

const RegisterForChip kPortableWeightGradientKernel(Chip::kAny,
                                                    {{kWeightGradient,
                                                      kernel_entry<weight_gradient_portable>()}});

}  // namespace
}  // namespace tilemoe::gemm
