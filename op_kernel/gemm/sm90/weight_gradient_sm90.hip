// The weight gradient's GEMM on Hopper: warp specialised and persistent, as pipeline.h's is.
//
// wgmma takes both operands as they lie, with k across rows, so nothing is transposed. TMA cannot
// gather those rows, so the whole producer warpgroup copies them by cp.async. A stage has a box of
// 64 routes by 64 columns for each 64 of A's columns, and then of B's.
//
//   full[stage]    completes when every producer thread's copies are in
//   empty[stage]   completes when each consumer warp has left it
//
// Both sides find the block's tiles by themselves, so the producers run ahead across tiles. An
// expert of 500 routes has only eight k-blocks, so little may come between two tiles' wgmmas.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/gradient_rows.h"

namespace tilemoe::gemm {
namespace {

constexpr WeightGradientConfig kConfig = kHopperWeightGradient;
constexpr int kConsumerWarps = (kConfig.threads - hopper::kWarpgroupThreads) / wave::kSize;
constexpr Registers kRegisters{.at_launch = 168, .producer = 56, .consumer = 224};

// The stages and the accumulators are those of the wide key, which has the same tile.
using Stages = Pipeline<kHopperWide>;
static_assert(Stages::kRows == kConfig.rows && Stages::kBRows == kConfig.columns &&
              Stages::kConsumerWarps == kConsumerWarps);

// The block's tiles, one after another. Finding an expert's routes takes a chain of loads, so a
// warp's lanes do that for wave::kSize tiles at once.
class Tiles {
 public:
  __device__ Tiles(const KernelArgs& args, const WeightGradientTiling& tiling)
      : args_(args), tiling_(tiling) {
    look_ahead();
  }

  __device__ bool done() const { return index(0) >= gradient_tiles(tiling_); }

  __device__ void advance() {
    if (++turn_ % wave::kSize == 0) look_ahead();
  }

  __device__ GradientTile place() const {
    return {current(place_.expert), current(place_.row), current(place_.column)};
  }

  // There are none once it is done.
  __device__ RowTile routes() const { return {0, current(routes_.first), current(routes_.rows)}; }

 private:
  __device__ int index(int ahead) const {
    return block::index() + static_cast<int>(turn_ + ahead) * block::count();
  }

  __device__ int32_t current(int32_t by_lane) const {
    return wave::broadcast(by_lane, static_cast<int>(turn_ % wave::kSize));
  }

  __device__ void look_ahead() {
    const int own = index(wave::lane());
    place_ = gradient_tile(tiling_, kConfig, own);
    routes_ = own < gradient_tiles(tiling_) ? args_.routes_of(place_.expert) : RowTile{};
    wave::sync();
  }

  const KernelArgs& args_;
  const WeightGradientTiling& tiling_;
  unsigned turn_ = 0;
  GradientTile place_{};
  RowTile routes_{};
};

class Work {
 public:
  __device__ Work(const KernelArgs& args, const WeightGradientTiling& tiling)
      : args_(args), tiling_(tiling) {}

  __device__ hopper::Barrier full(int stage) const { return barrier(2 * stage); }
  __device__ hopper::Barrier empty(int stage) const { return barrier(2 * stage + 1); }

 protected:
  __device__ const WeightGradientDesc& desc() const { return tiling_.desc; }

  const KernelArgs& args_;
  const WeightGradientTiling& tiling_;

 private:
  __device__ hopper::Barrier barrier(int index) const {
    return hopper::Barrier(block::shared(tiling_.barriers) + index);
  }
};

// Eight neighbouring lanes copy a route's row of each box, and a thread serves kSweeps routes.
// Each of a warp's routes is looked up by two of its lanes: one finds its row of A, and one of B.
class Producer : Work {
 public:
  using Work::Work;

  __device__ void run() {
    const bool aligned = uniform(int{is_words(a_) && is_words(b_)}) != 0;
    PipelineState stage{kConfig.max_stages};
    Tiles tiles(args_, tiling_);
    int32_t next = look_up(tiles.routes(), 0);
    while (!tiles.done()) {
      const GradientTile tile = tiles.place();
      const RowTile all = tiles.routes();
      const Columns a = columns_of(a_, tile.row, desc().m);
      const Columns b = columns_of(b_, tile.column, desc().n);
      const bool whole =
          tile.row + kConfig.rows <= desc().m && tile.column + kConfig.columns <= desc().n;
      tiles.advance();
      const int32_t after_tile = look_up(tiles.routes(), 0);
      for (const int first : Stride<int>{0, all.rows, kKBlockRoutes}) {
        const uint32_t offset = offset_of(next);
        next = look_up(all, first + kKBlockRoutes);
        const int rows = all.rows - first;
        empty(stage.index).wait(stage.phase ^ 1);
        if (!aligned) [[unlikely]] {
          copy_by_bytes(tile, all, first, stage.index);
        } else if (whole && rows >= kKBlockRoutes) {
          gather<true>(a, b, offset, rows, stage.index);
        } else {
          gather<false>(a, b, offset, rows, stage.index);
        }
        stage.advance();
      }
      next = after_tile;
    }
    // A thread must not exit before its cp.async copies have completed.
    commit_copies();
    await_copies(0);
  }

 private:
  static constexpr int kSweep =
      hopper::kWarpgroupThreads / kKBlockWords;                  // The rows copied at once,
  static constexpr int kWarpSweep = wave::kSize / kKBlockWords;  // and a warp's part of them.
  static constexpr int kSweeps = kKBlockRoutes / kSweep;
  static constexpr int kWarpRoutes = kSweeps * kWarpSweep;
  static constexpr int kABoxes = kConfig.rows / hopper::kBoxSide;
  static constexpr int kBBoxes = kConfig.columns / hopper::kBoxSide;
  static constexpr int kBoxWords = kKBlockRoutes * kKBlockWords;
  static_assert(2 * kWarpRoutes == wave::kSize);

  __device__ static unsigned thread() {
    return static_cast<unsigned>(block::thread()) % hopper::kWarpgroupThreads;
  }
  __device__ static unsigned word() { return thread() % kKBlockWords; }
  __device__ static int first_row() { return static_cast<int>(thread() / kKBlockWords); }

  // Whether an operand's rows are aligned, and its words can be counted in 32 bits.
  __device__ bool is_words(const View& rows) const {
    const Route last = args_.last_route();
    const uint64_t bytes = last.token * rows.strides.outer + last.choice * rows.strides.inner;
    return rows.alignment() % sizeof(Word) == 0 && bytes / sizeof(Word) <= UINT32_MAX;
  }

  // The lane's route in the k-block from `first` on, or past the last any route.
  __device__ int32_t look_up(const RowTile& all, int first) const {
    const unsigned own = thread() % kWarpRoutes;
    const int position = first + static_cast<int>(own / kWarpSweep * kSweep + own % kWarpSweep +
                                                  thread() / wave::kSize * kWarpSweep);
    return position < all.rows ? row_at(looks_up_a_, all, position).index : 0;
  }

  // The row of A or of B that belongs to a position.
  __device__ Route row_at(bool of_a, const RowTile& all, int position) const {
    const bool sorted = of_a ? desc().a.sorted : desc().b.sorted;
    return sorted ? args_.route(all.first + position) : args_.route(all, position);
  }

  // In words from the first row of the lane's operand.
  __device__ uint32_t offset_of(int32_t index) const {
    const Route route = args_.route(index);
    return route.token * token_words_ + route.choice * choice_words_;
  }

  // An operand's first row, from the thread's word of the tile's first box on.
  struct Columns {
    const Word* words;
    int boxes;  // Those in which that word lies within a row.
  };

  __device__ static Columns columns_of(const View& rows, int start, int end) {
    const int own = start + static_cast<int>(word()) * kVector;
    return {reinterpret_cast<const Word*>(rows.at<uint16_t>(0) + own),
            ceil_div(end - own, hopper::kBoxSide)};
  }

  __device__ static Word* words(int stage, int row) {
    return reinterpret_cast<Word*>(Stages::row(stage)) + swizzled(row, word());
  }

  // What lies past the routes or the columns becomes zeros. With kWhole, nothing does.
  template <bool kWhole>
  __device__ void gather(const Columns& a, const Columns& b, uint32_t offset, int rows,
                         int stage) const {
    const uint32_t to = shared_address(words(stage, first_row()));
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) {
      const auto copy = [&](const Columns& columns, int first_lane, int first_box, int boxes) {
        const int source = first_lane + i * kWarpSweep + first_row() % kWarpSweep;
        const Word* from = hopper::word_at(columns.words, wave::shuffle(offset, source));
        const int wanted = first_row() + i * kSweep < rows ? columns.boxes : 0;
        TILEMOE_UNROLL
        for (int box = 0; box < boxes; ++box) {
          const int words = (first_box + box) * kBoxWords + i * kSweep * kKBlockWords;
          hopper::gather_word(to + words * sizeof(Word), from + box * kKBlockWords,
                              kWhole || box < wanted);
        }
      };
      copy(a, 0, 0, kABoxes);
      copy(b, kWarpRoutes, kABoxes, kBBoxes);
    }
    full(stage).arrive_after_copies();
  }

  __device__ void copy_by_bytes(const GradientTile& tile, const RowTile& all, int first,
                                int stage) const {
    for (const int row : Stride<int>{first_row(), kKBlockRoutes, kSweep}) {
      const bool present = first + row < all.rows;
      for (const int box : one_by_one(kABoxes + kBBoxes)) {
        const bool of_a = box < kABoxes;
        const Route route = row_at(of_a, all, present ? first + row : 0);
        const int column = (of_a ? tile.row : tile.column - kConfig.rows) + box * hopper::kBoxSide +
                           static_cast<int>(word()) * kVector;
        const std::byte* from =
            of_a ? a_.at(route.token, route.choice) : b_.at(route.token, route.choice);
        const bool wanted = present && column < (of_a ? desc().m : desc().n);
        words(stage, row)[box * kBoxWords] =
            read_bytes(from + column * sizeof(uint16_t), wanted ? sizeof(Word) : 0);
      }
    }
    hopper::fence_async_proxy();
    full(stage).arrive();
  }

  const View a_ = args_.view(desc().a);
  const View b_ = args_.view(desc().b);
  const bool looks_up_a_ = wave::lane() < kWarpRoutes;
  const uint32_t token_words_ = (looks_up_a_ ? a_.strides.outer : b_.strides.outer) / sizeof(Word);
  const uint32_t choice_words_ = (looks_up_a_ ? a_.strides.inner : b_.strides.inner) / sizeof(Word);
};

// Each of the two warpgroups has 64 rows of the tile. `Rows` takes them to D; see gradient_rows.h.
template <class T, class Rows>
class Consumer : Work {
 public:
  using Work::Work;

  __device__ void run() {
    PipelineState stage{kConfig.max_stages};
    GradientSums sums = {};  // A tile's first wgmma overwrites them.
    for (Tiles tiles(args_, tiling_); !tiles.done(); tiles.advance()) {
      const int k_blocks = ceil_div(tiles.routes().rows, kKBlockRoutes);
      rows_.begin(tiles.place(), k_blocks);
      if (k_blocks > 0) mainloop(sums, k_blocks, stage);
      rows_.end(sums);
    }
    rows_.finish();
  }

 private:
  // One k-block's wgmmas are always in flight, so a stage is released one k-block late.
  __device__ void mainloop(GradientSums& sums, int k_blocks, PipelineState& stage) {
    hopper::Wgmma<T, true, true> wgmma;
    int in_flight = 0;
    for (const int k_block : one_by_one(k_blocks)) {
      full(stage.index).wait(stage.phase);
      hopper::acquire_for_wgmma();
      wgmma.start(sums, Stages::operand<true>(stage.index, own_rows_),
                  Stages::operand<true>(stage.index, kConfig.rows), k_block > 0);
      wgmma.template wait<1>(sums);
      if (k_block > 0) Stages::arrive_as_warp(empty(in_flight));
      rows_.beside(k_block);
      in_flight = stage.index;
      stage.advance();
    }
    wgmma.template wait<0>(sums);
    Stages::arrive_as_warp(empty(in_flight));
  }

  const int own_rows_ = uniform(block::thread() / hopper::kWarpgroupThreads * hopper::kBoxSide);
  Rows rows_{args_, tiling_};
};

template <class T>
__device__ void consume(const KernelArgs& args, const WeightGradientTiling& tiling) {
  tiling.desc.accumulates ? Consumer<T, AddedRows>(args, tiling).run()
                          : Consumer<T, StoredRows<T>>(args, tiling).run();
}

TILEMOE_KERNEL(kConfig.threads)
void weight_gradient_sm90(TILEMOE_IN Arguments arguments, TILEMOE_IN WeightGradientTiling tiling,
                          TILEMOE_IN Context context) {
  const KernelArgs args(arguments, tiling.schedule, context);
  if (const int stage = block::thread(); stage < kConfig.max_stages) {
    Work(args, tiling).full(stage).init(hopper::kWarpgroupThreads);
    Work(args, tiling).empty(stage).init(kConsumerWarps);
    hopper::publish_barriers();
  }
  block::sync();
  grid::take_turn();
  if (uniform(wave::index()) >= kConsumerWarps) {
    hopper::keep_registers<kRegisters.producer, kRegisters.at_launch>();
    Producer(args, tiling).run();
  } else {
    hopper::keep_registers<kRegisters.consumer, kRegisters.at_launch>();
    tiling.desc.a.dtype == DType::kFloat16 ? consume<Half>(args, tiling)
                                           : consume<BFloat16>(args, tiling);
  }
}

const RegisterForChip kHopperWeightGradientKernel(Chip::kSm90,
                                                  {{kWeightGradient,
                                                    kernel_entry<weight_gradient_sm90>()}});

}  // namespace
}  // namespace tilemoe::gemm

#endif
