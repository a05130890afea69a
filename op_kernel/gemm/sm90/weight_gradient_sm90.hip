// The weight gradient's GEMM on Hopper: warp specialised and persistent, as pipeline.h's is.
//
// wgmma takes both operands as they lie, with k across rows, so nothing is transposed. TMA cannot
// gather those rows, so the whole producer warpgroup copies them by cp.async. A stage has a box of
// 64 routes by 64 columns for each 64 of A's columns, and then of B's.
//
//   full[stage]    completes when every producer thread's copies are in
//   empty[stage]   completes when each consumer warp has left it
//
// Both sides find the block's tiles by themselves, so the producers run ahead across tiles.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/register.h"
#include "op_kernel/gemm/sm90/deferred_rows.h"
#include "op_kernel/gemm/weight_gradient.h"

namespace tilemoe::gemm {
namespace {

constexpr WeightGradientConfig kConfig = kHopperWeightGradient;
constexpr int kConsumerWarps = (kConfig.threads - hopper::kWarpgroupThreads) / wave::kSize;
constexpr Registers kRegisters{.at_launch = 168, .producer = 56, .consumer = 224};

// The stages and the accumulators are those of the wide key, which has the same tile.
using Stages = Pipeline<kHopperWide>;
static_assert(Stages::kRows == kConfig.rows && Stages::kBRows == kConfig.columns &&
              Stages::kConsumerWarps == kConsumerWarps);

class Work {
 public:
  __device__ Work(const KernelArgs& args, const WeightGradientTiling& tiling)
      : args_(args), tiling_(tiling) {}

  __device__ hopper::Barrier full(int stage) const { return barrier(2 * stage); }
  __device__ hopper::Barrier empty(int stage) const { return barrier(2 * stage + 1); }

  __device__ Stride<int> indices() const {
    return {block::index(), gradient_tiles(tiling_), block::count()};
  }

  __device__ GradientTile tile(int index) const { return gradient_tile(tiling_, kConfig, index); }

 protected:
  __device__ const WeightGradientDesc& desc() const { return tiling_.desc; }

  const KernelArgs& args_;

 private:
  __device__ hopper::Barrier barrier(int index) const {
    return hopper::Barrier(block::shared(tiling_.barriers) + index);
  }

  const WeightGradientTiling& tiling_;
};

// Eight neighbouring lanes copy a route's row of each box, and a thread serves kSweeps routes.
class Producer : Work {
 public:
  using Work::Work;

  __device__ void run() {
    const bool aligned = (a_.alignment() | b_.alignment()) % sizeof(Word) == 0;
    PipelineState stage{kConfig.max_stages};
    for (const int index : indices()) {
      const GradientTile tile = this->tile(index);
      const RowTile all = args_.routes_of(tile.expert);
      const Columns a = columns_of(a_, tile.row, desc().m);
      const Columns b = columns_of(b_, tile.column, desc().n);
      Routes next = look_up(all, 0);
      for (const int first : Stride<int>{0, all.rows, kKBlockRoutes}) {
        const Routes routes = next;
        next = look_up(all, first + kKBlockRoutes);
        empty(stage.index).wait(stage.phase ^ 1);
        aligned ? gather(a, b, routes, stage.index) : copy_by_bytes(a, b, all, first, stage.index);
        stage.advance();
      }
    }
    // A thread must not exit before its cp.async copies have completed.
    commit_copies();
    await_copies(0);
  }

 private:
  static constexpr int kSweep = hopper::kWarpgroupThreads / kKBlockWords;
  static constexpr int kSweeps = kKBlockRoutes / kSweep;
  static constexpr int kABoxes = kConfig.rows / hopper::kBoxSide;
  static constexpr int kBBoxes = kConfig.columns / hopper::kBoxSide;
  static constexpr int kBoxWords = kKBlockRoutes * kKBlockWords;
  static constexpr int32_t kNoRoute = -1;

  struct Routes {
    int32_t indices[kSweeps];
  };

  __device__ static unsigned word() {
    return static_cast<unsigned>(block::thread()) % kKBlockWords;
  }
  __device__ static int first_row() {
    return static_cast<unsigned>(block::thread()) % hopper::kWarpgroupThreads / kKBlockWords;
  }

  __device__ int32_t route_at(const RowTile& routes, int position) const {
    return position < routes.rows ? args_.route(routes, position).index : kNoRoute;
  }

  __device__ Routes look_up(const RowTile& all, int first) const {
    Routes routes;
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i)
      routes.indices[i] = route_at(all, first + first_row() + i * kSweep);
    return routes;
  }

  // An operand from the thread's word of the tile's first box on.
  struct Columns {
    View rows;
    int boxes;  // Those in which that word lies within a row.
  };

  __device__ static Columns columns_of(View rows, int start, int end) {
    const int own = start + static_cast<int>(word()) * kVector;
    rows.data += own * sizeof(uint16_t);
    return {rows, ceil_div(end - own, hopper::kBoxSide)};
  }

  // Calls `copy(box, from, wanted)` for the thread's word of each box. What lies past the routes or
  // the columns is not wanted, and becomes zeros.
  template <class Copy>
  __device__ void for_each_box(const Columns& a, const Columns& b, int32_t index, Copy copy) const {
    const Route route = args_.route(greatest(index, 0));
    const auto each = [&](const Columns& columns, int first_box, int boxes) {
      const auto* from = columns.rows.at<const Word>(route.token, route.choice);
      TILEMOE_UNROLL
      for (int box = 0; box < boxes; ++box)
        copy(first_box + box, from + box * kKBlockWords, index != kNoRoute && box < columns.boxes);
    };
    each(a, 0, kABoxes);
    each(b, kABoxes, kBBoxes);
  }

  __device__ static Word* words(int stage, int row) {
    return reinterpret_cast<Word*>(Stages::row(stage)) + swizzled(row, word());
  }

  __device__ void gather(const Columns& a, const Columns& b, const Routes& routes,
                         int stage) const {
    Word* to = words(stage, first_row());
    TILEMOE_UNROLL
    for (int i = 0; i < kSweeps; ++i) {
      for_each_box(a, b, routes.indices[i], [&](int box, const Word* from, bool wanted) {
        start_copy(to + box * kBoxWords + i * kSweep * kKBlockWords, from, wanted);
      });
    }
    full(stage).arrive_after_copies();
  }

  __device__ void copy_by_bytes(const Columns& a, const Columns& b, const RowTile& all, int first,
                                int stage) const {
    for (const int row : Stride<int>{first_row(), kKBlockRoutes, kSweep}) {
      for_each_box(a, b, route_at(all, first + row), [&](int box, const Word* from, bool wanted) {
        words(stage, row)[box * kBoxWords] =
            read_bytes(reinterpret_cast<const std::byte*>(from), wanted ? sizeof(Word) : 0);
      });
    }
    hopper::fence_async_proxy();
    full(stage).arrive();
  }

  const View a_ = args_.view(desc().a);
  const View b_ = args_.view(desc().b);
};

// Each of the two warpgroups has 64 rows of the tile. A D in 16 bits waits in registers, and is
// stored beside the next tile's first wgmmas.
template <class T>
class Consumer : Work, WideLayout {
 public:
  using Work::Work;

  __device__ void run() {
    const bool aligned =
        uniform(static_cast<uint32_t>(args_.view(desc().d).alignment())) % sizeof(Word) == 0;
    PipelineState stage{kConfig.max_stages};
    for (int index : indices()) {
      const int routes = args_.routes_of(this->tile(index).expert).rows;
      const int k_blocks = uniform(ceil_div(routes, kKBlockRoutes));
      if (k_blocks < Deferred::kPieces || !aligned) deferred_.flush(aligned);
      Accumulators acc = {};
      if (k_blocks > 0) mainloop(acc, k_blocks, stage);
      keep_rolled(index);  // Or the tile's place would stay in registers through the mainloop.
      const GradientTile tile = this->tile(index);
      Deferred rows;
      if (!desc().accumulates) {
        pack_halves(tile, acc, rows);
      } else if (k_blocks > 0) {
        add_to_d(tile, acc);
      }
      deferred_ = rows;
    }
    deferred_.flush(aligned);
  }

 private:
  using Deferred = DeferredRows<2>;
  using Accumulators = float[2][kAccumulators];

  // One k-block's wgmmas are always in flight, so a stage is released one k-block late.
  __device__ void mainloop(Accumulators& acc, int k_blocks, PipelineState& stage) {
    const int own_rows = uniform(block::thread() / hopper::kWarpgroupThreads * hopper::kBoxSide);
    hopper::Wgmma<T, true, true> wgmma;
    int in_flight = 0;
    for (const int k_block : one_by_one(k_blocks)) {
      full(stage.index).wait(stage.phase);
      hopper::fence_async_proxy();
      wgmma.start(acc, Stages::operand<true>(stage.index, own_rows),
                  Stages::operand<true>(stage.index, kConfig.rows), true);
      wgmma.template wait<1>(acc);
      if (k_block > 0) Stages::arrive_as_warp(empty(in_flight));
      if (k_block < Deferred::kPieces) deferred_.store(k_block);
      in_flight = stage.index;
      stage.advance();
    }
    wgmma.template wait<0>(acc);
    Stages::arrive_as_warp(empty(in_flight));
  }

  // The thread's first or second row of D, or null if that is past the last.
  __device__ std::byte* row_of_d(const GradientTile& tile, int second) const {
    const int at = tile.row + row(second);
    return at < desc().m ? args_.view(desc().d).at(tile.expert, at) : nullptr;
  }

  __device__ void pack_halves(const GradientTile& tile, const Accumulators& acc,
                              Deferred& rows) const {
    TILEMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows.add([&](int second) { return row_of_d(tile, second); }, desc().n,
               std::is_same_v<T, Half> ? DType::kFloat16 : DType::kBFloat16, half, tile.column,
               acc[half]);
    }
  }

  // The four lanes of a row cover whole sectors. All of a batch's loads are in flight at once.
  __device__ void add_to_d(const GradientTile& tile, const Accumulators& acc) const {
    constexpr int kBatch = 8;
    constexpr int kVectors = kConfig.columns / kVector;
    const int first = tile.column + matrix::column(0);
    TILEMOE_UNROLL
    for (int second = 0; second < 2; ++second) {
      float* to = reinterpret_cast<float*>(row_of_d(tile, second));
      const int columns = to == nullptr ? 0 : desc().n - first;
      TILEMOE_UNROLL
      for (int batch = 0; batch < kVectors; batch += kBatch) {
        float old[2 * kBatch] = {};
        const auto column = [&](int i) { return (batch + i / 2) * kVector + i % 2; };
        TILEMOE_UNROLL
        for (int i = 0; i < 2 * kBatch; ++i) {
          if (column(i) < columns) old[i] = as_global(to)[first + column(i)];
        }
        TILEMOE_UNROLL
        for (int i = 0; i < 2 * kBatch; ++i) {
          const int own = 4 * (batch + i / 2) + 2 * second + i % 2;
          if (column(i) < columns)
            as_global(to)[first + column(i)] =
                old[i] + acc[own / kAccumulators][own % kAccumulators];
        }
      }
    }
  }

  Deferred deferred_;
};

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
    tiling.desc.a.dtype == DType::kFloat16 ? Consumer<Half>(args, tiling).run()
                                           : Consumer<BFloat16>(args, tiling).run();
  }
}

const RegisterForChip kHopperWeightGradientKernel(Chip::kSm90,
                                                  {{kWeightGradient,
                                                    kernel_entry<weight_gradient_sm90>()}});

}  // namespace
}  // namespace tilemoe::gemm

#endif
