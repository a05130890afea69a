// The pipeline of Hopper's warp-specialised, persistent GEMM. A block's last warpgroup produces,
// and the others consume. The block stays on its SM and takes work tile after work tile, and the
// producers run ahead across tiles by as many k-blocks as there are stages.
//
// A warp issues few instructions in a k-block's time, so each producer has one job:
//
//   weight producer     one warp, which chooses the work tiles and loads B by TMA
//   row producers       two warps, which gather A's rows and the scales by cp.async. Rows that
//                       are neighbours in memory come by TMA; see row_boxes.h.
//   setup warp          writes the tensor maps, and then loads each work tile's EpilogueParams
//
//   mbarrier         Completes when                             So that
//   mapped           the setup warp has written the maps        TMA may load through them
//   posted[slot]     the weight producer has chosen a tile      all others may start on it
//   full[stage]      the row producers' and TMA's bytes are in  the consumers may read the stage
//   empty[stage]     each consumer warp has left it             the producers may fill it again
//   prepared[slot]   the setup warp has loaded the params       the consumers may run the epilogue
//   done[slot]       each consumer and row producer warp is     the tile after next may take the
//                    through with the tile                      slot
//
// All warps count k-blocks and tiles alike. Each use of a stage or a slot is one phase of its
// mbarriers, and nobody can get a whole phase ahead, so one bit names the phase. A work tile of
// kNoRows ends the block.
//
// The weight producer posts no other tile before it has made the PDL wait, unless params.prefetch
// is kWeights. So whoever has a tile may read its routes, and all that belongs to B.
//
// Packed weights need no tensor maps; see panels.h. A few routes need no sort; see few_routes.h.
// cluster.h adds what two blocks need to share their B, and chain.h lets two GEMMs overlap.
//
// A block starts on the work tile of its own number, and draws each further one from an atomic
// counter. Tiles then start in the scheduler's order however the blocks drift, which keeps the
// operands that they share in L2. If no launch lists the tiles, and so resets that counter, a block
// strides by the size of the grid.
#pragma once

#include "op_kernel/gemm/epilogue_params.h"
#include "op_kernel/gemm/sm90/few_routes.h"
#include "op_kernel/gemm/stage.h"
#include "op_kernel/platform/hopper.h"

namespace tilemoe::gemm {

inline constexpr int kRowProducerWarps = 2;
inline constexpr int kRowProducerThreads = kRowProducerWarps * wave::kSize;

// Marks a value that all lanes have as warp-uniform, by a shuffle. The compiler then keeps what
// follows from it in uniform registers, where wgmma and TMA want their operands, and cannot
// rematerialise it in every k-block.
template <class T>
__device__ T uniform(T value) {
  return wave::shuffle(value, 0);
}

// TMA and cp.async need rows that are aligned to 16 bytes, and the row producers count A's words in
// 32 bits. Planning sees no addresses, so the kernel checks, and otherwise copies by bytes.
__device__ inline bool is_aligned(const KernelArgs& args, const GemmParams& params) {
  const View a = args.rows(params.a.values);
  const View b = args.view(params.desc.b.values);
  uint64_t bits = a.alignment() | reinterpret_cast<uintptr_t>(b.data);
  // Experts' sizes are multiples of a word, but linear's weights have any stride of the caller's.
  if (const int64_t pitch = b.strides.inner; params.desc.b.values.strides.inner == kRowStride)
    bits |= pitch >= params.row_bytes && pitch <= INT32_MAX ? pitch : 1;
  const Route last = args.last_route();
  const uint64_t words = (a.at(last.token, last.choice) - a.at(0)) / sizeof(Word);
  return uniform(bits % sizeof(Word) == 0 && words <= UINT32_MAX ? 1 : 0) != 0;
}

// Where a tile's row lies in A.
template <int32_t kKey>
__device__ Route route_of_a(const KernelArgs& args, const GemmParams& params, const RowTile& tile,
                            int row) {
  if (params.a.values.sorted) return args.route(tile.first + row);
  return FewRoutes<kKey>::route(args, tile, row);
}

inline constexpr int32_t kNoRows = -1;

// Of each thread. The producers may give some of theirs to the consumers (setmaxnreg).
struct Registers {
  int at_launch;
  int producer = at_launch;
  int consumer = at_launch;
};

// A position among `count` stages or slots, and the phase of their mbarriers.
struct PipelineState {
  int count;
  int index = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++index < count) return;
    index = 0;
    phase ^= 1;
  }
};

// The block's stages, slots and mbarriers in shared memory.
template <int32_t kKey>
class Pipeline {
 public:
  static constexpr int kRows = config_of(kKey).tile.rows;
  static constexpr int kBRows = config_of(kKey).tile.b_rows;
  static constexpr bool kPacked = config_of(kKey).packed;
  static constexpr bool kChains = config_of(kKey).chains;
  static constexpr bool kGroupsRoutes = config_of(kKey).groups_routes();
  static constexpr bool kDefersStores = kKey == kHopperWide;  // See deferred_rows.h.
  static constexpr int kStageKBlocks = config_of(kKey).stage_k_blocks;
  static constexpr int kKBlockRows = kPacked ? kRows : kRows + kBRows;
  static constexpr int kStageRows = kStageKBlocks * kKBlockRows;
  static constexpr int kConsumerWarps = config_of(kKey).waves();
  static constexpr int kConsumerThreads = kConsumerWarps * wave::kSize;
  static_assert(config_of(kKey).producer_threads == hopper::kWarpgroupThreads);

  // A's rows are loaded in groups, as far as a work tile has any: those of a wgmma, if that is
  // fixed.
  static constexpr int kGroupRows = least(kRows, config_of(kKey).in_pairs ? 32 : 64);

  // A k-block has a block scale for each of kSpans equal spans of its B rows.
  static constexpr int kSpans = 4;
  static constexpr int kSpanRows = kBRows / kSpans;

  __device__ explicit Pipeline(const SharedLayout& layout) : layout_(layout) {}

  // A block that has its SM to itself always has all its stages, which the compiler should know.
  __device__ int stages() const {
    constexpr int kAll = config_of(kKey).max_stages;
    constexpr bool kAlone = config_of(kKey).blocks_per_core == 1;
    return kAlone && !kPacked ? kAll : layout_.stages;
  }

  // The whole block initialises the mbarriers. One warp's lanes would do so one after another, so
  // every warp takes some.
  __device__ void init(bool paired) const {
    if (const int i = block::thread(); !kPacked && i < kSpans * kStageKBlocks * stages())
      scales(0, i / kSpans)[kRows + i % kSpans] = 1;
    if (hopper::elected()) {
      for (const int stage : block::by_wave(stages())) {
        full(stage).init(kRowProducerThreads + 1);
        empty(stage).init(kConsumerWarps);
      }
      if (const int slot = wave::count() - 1 - wave::index(); slot < kTileSlots) {
        posted(slot).init(1);
        prepared(slot).init(wave::kSize);
        done(slot).init(kConsumerWarps + kRowProducerWarps);
      } else if (slot == kTileSlots) {
        mapped().init(1);
        consumers().init(kConsumerThreads);
      } else if (paired && slot == kTileSlots + 1) {
        met(0).init(1);
        met(1).init(1);
        drawn().init(1);
      }
      hopper::publish_barriers();
    }
    paired ? hopper::cluster_sync() : block::sync();
  }

  __device__ hopper::Barrier posted(int slot) const { return barrier(slot); }
  __device__ hopper::Barrier prepared(int slot) const { return barrier(kTileSlots + slot); }
  __device__ hopper::Barrier done(int slot) const { return barrier(2 * kTileSlots + slot); }
  __device__ hopper::Barrier mapped() const { return barrier(3 * kTileSlots + 1); }
  __device__ hopper::Barrier full(int stage) const { return barrier(kTileBarriers + 2 * stage); }
  __device__ hopper::Barrier empty(int stage) const {
    return barrier(kTileBarriers + 1 + 2 * stage);
  }

  // For the consumer threads to synchronise among themselves.
  __device__ hopper::Barrier consumers() const { return barrier(3 * kTileSlots); }

  // Between the blocks of a cluster; see cluster.h.
  __device__ hopper::Barrier met(int turn) const { return barrier(3 * kTileSlots + 2 + turn); }
  __device__ hopper::Barrier drawn() const { return barrier(3 * kTileSlots + 4); }

  // For each of its k-blocks, a stage holds the tile's rows of A, and then its B rows unless those
  // are packed.
  __device__ static std::byte* row(int stage, int row = 0) {
    auto* base = static_cast<std::byte*>(block::shared_base());
    const uint32_t slack = -shared_address(base) % kStageAlignment;
    return base + slack + (stage * kStageRows + row) * kKBlockBytes;
  }

  // The same place, as an operand of wgmma.
  template <bool kTransposed = false>
  __device__ static hopper::Swizzled<kTransposed> operand(int stage, int first_row = 0) {
    return hopper::Swizzled<kTransposed>::at(shared_address(row(0)))
        .from_row(stage * kStageRows + first_row);
  }

  // A stage's records of one panel of packed weights.
  __device__ std::byte* panel(int stage, int panel) const {
    return block::shared(layout_.panels) +
           (stage * (kBRows / kPanelRows) + panel) * layout_.panel_pitch;
  }

  __device__ int record_bytes() const {
    return static_cast<unsigned>(layout_.panel_pitch - kTrailerBytes) / kStageKBlocks;
  }

  __device__ std::byte* tensor_map_scratch(int writer) const {
    return row(stages()) + writer * kTensorMapBytes;
  }

  // The scales of a stage's k-block: of each row of A, then of each span. Without block scales the
  // spans' stay 1.
  __device__ float* scales(int stage, int k_block = 0) const {
    return block::shared(layout_.scales) + (stage * kStageKBlocks + k_block) * (kRows + kSpans);
  }

  __device__ WorkTile& work(int slot) const { return block::shared(layout_.work)[slot]; }
  __device__ const SharedLayout& layout() const { return layout_; }

  __device__ EpilogueParams epilogue_params(const KernelArgs& args, const GemmParams& params,
                                            int slot) const {
    return {args, params, layout_, {kRows, kBRows}, slot, config_of(kKey).in_pairs};
  }

  // Calls `use(tile)` for each tile of columns in a work tile. A strip of several shares what it
  // costs to choose a work tile and to look up its rows, which with a short k is most of its time.
  template <class Use>
  __device__ static void for_each_tile(const GemmParams& params, const WorkTile& work, Use use) {
    if constexpr (config_of(kKey).strips) {
      WorkTile tile = work;
      const int first = uniform(work.column);
      const int end = least(first + params.work_columns, params.desc.n);
      for (const int column : Stride<int>{first, end, params.tile_columns}) {
        tile.column = column;
        use(tile);
      }
    } else {
      use(work);
    }
  }

  // One arrival for the whole warp, once all its lanes are here.
  __device__ static void arrive_as_warp(hopper::Barrier barrier) {
    wave::sync();
    if (hopper::elected()) barrier.arrive();
  }

  // A consumer warpgroup that has no part in a work tile only releases its stages, and leaves the
  // tensor cores to the other.
  __device__ void skip_stages(int count, PipelineState& stage) const {
    for ([[maybe_unused]] const int i : one_by_one(count)) {
      full(stage.index).wait(stage.phase);
      arrive_as_warp(empty(stage.index));
      stage.advance();
    }
  }

 private:
  __device__ hopper::Barrier barrier(int index) const {
    return hopper::Barrier(block::shared(layout_.barriers) + index);
  }

  const SharedLayout& layout_;
};

}  // namespace tilemoe::gemm
