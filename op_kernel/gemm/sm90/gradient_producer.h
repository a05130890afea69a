// The producer warps of the weight gradient's GEMM that gather rows by cp.async.
#pragma once

#include "op_kernel/gemm/sm90/gradient_pipeline.h"

namespace tilemoe::gemm {

// Eight neighbouring lanes copy a route's row of each box, and a thread serves kSweeps routes.
// Each of a warp's routes is looked up by two of its lanes: one finds its row of A, and one of B.
// With kBoxes, B comes by TMA instead, and a warp has twice the routes.
template <bool kBoxes>
class GradientProducer : GradientPipeline {
 public:
  __device__ explicit GradientProducer(const GradientPipeline& pipeline)
      : GradientPipeline(pipeline) {}

  __device__ void run() {
    PipelineState stage{kStages};
    GradientKBlocks ahead(*this);
    Batch next = look_up(ahead);
    for (GradientKBlocks now(*this); !now.done();) {
      Batch batch = next;
      next = look_up(ahead);
      for ([[maybe_unused]] const int i : one_by_one(kBatch)) {
        if (now.done()) break;
        copy(now, offset_of(batch.shift(0)), stage);
        stage.advance();
        now.advance();
      }
    }
    // A thread must not exit before its cp.async copies have completed.
    commit_copies();
    await_copies(0);
  }

 private:
  static constexpr int kRows = GradientStages::kRows;
  static constexpr int kColumns = GradientStages::kBRows;
  static constexpr int kSweep =
      gathering_threads(kBoxes) / kKBlockWords;                  // The rows copied at once,
  static constexpr int kWarpSweep = wave::kSize / kKBlockWords;  // and a warp's part of them.
  static constexpr int kSweeps = kKBlockRoutes / kSweep;
  static constexpr int kWarpRoutes = kSweeps * kWarpSweep;
  static constexpr int kABoxes = kRows / hopper::kBoxSide;
  static constexpr int kBBoxes = kColumns / hopper::kBoxSide;
  static constexpr int kBoxWords = kKBlockRoutes * kKBlockWords;
  static_assert((kBoxes ? 1 : 2) * kWarpRoutes == wave::kSize);

  __device__ static unsigned thread() {
    return static_cast<unsigned>(block::thread()) % hopper::kWarpgroupThreads;
  }
  __device__ static unsigned word() { return thread() % kKBlockWords; }
  __device__ static int first_row() { return static_cast<int>(thread() / kKBlockWords); }

  // A load returns only after the copies that were started before it. So a lane looks up its
  // routes of as many k-blocks at once as there are stages, and uses them a whole batch later.
  static constexpr int kBatch = kStages;

  struct Batch {
    uint32_t routes[kBatch];

    // Takes the first out, and puts `last` in.
    __device__ uint32_t shift(uint32_t last) {
      const uint32_t first = routes[0];
      TILEMOE_UNROLL
      for (int i = 0; i < kBatch; ++i) routes[i] = i + 1 < kBatch ? routes[i + 1] : last;
      return first;
    }
  };

  // Past a k-block's last route it gives any.
  __device__ Batch look_up(GradientKBlocks& k_blocks) const {
    const unsigned lane = thread() % kWarpRoutes;
    const int own = static_cast<int>(lane / kWarpSweep * kSweep + lane % kWarpSweep +
                                     thread() / wave::kSize * kWarpSweep);
    Batch batch{};
    for ([[maybe_unused]] const int i : one_by_one(kBatch)) {
      batch.shift(own < k_blocks.routes().rows ? k_blocks.routes().first + own : 0);
      k_blocks.advance();
    }
    if (!(looks_up_a_ ? desc().a : desc().b).sorted) {
      TILEMOE_UNROLL
      for (uint32_t& route : batch.routes)
        route = args_.unchecked_route(static_cast<int32_t>(route));
    }
    return batch;
  }

  // The row of A or of B that belongs to a position.
  __device__ Route row_at(bool of_a, const RowTile& all, int position) const {
    const bool sorted = of_a ? desc().a.sorted : desc().b.sorted;
    return sorted ? args_.route(all.first + position) : args_.route(all, position);
  }

  // In words from the first row of the lane's operand.
  __device__ uint32_t offset_of(uint32_t index) const {
    const Route route = args_.checked(index);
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
    return reinterpret_cast<Word*>(GradientStages::row(stage)) + swizzled(row, word());
  }

  __device__ void copy(const GradientKBlocks& k_block, uint32_t offset,
                       const PipelineState& stage) const {
    const GradientTile& tile = k_block.tile();
    const int rows = k_block.routes().rows;
    const Columns a = columns_of(a_, tile.row, desc().m);
    const Columns b = columns_of(b_, tile.column, desc().n);
    const bool whole = rows == kKBlockRoutes && tile.row + kRows <= desc().m &&
                       (kBoxes || tile.column + kColumns <= desc().n);
    empty(stage.index).wait(stage.phase ^ 1);
    if (!by_words_) [[unlikely]] {
      copy_by_bytes(tile, k_block.routes(), stage.index);
    } else if (whole) {
      gather<true>(a, b, offset, rows, stage.index);
    } else {
      gather<false>(a, b, offset, rows, stage.index);
    }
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
      if constexpr (!kBoxes) copy(b, kWarpRoutes, kABoxes, kBBoxes);
    }
    full(stage).arrive_after_copies();
  }

  __device__ void copy_by_bytes(const GradientTile& tile, const RowTile& all, int stage) const {
    for (const int row : Stride<int>{first_row(), kKBlockRoutes, kSweep}) {
      const bool present = row < all.rows;
      for (const int box : one_by_one(kABoxes + kBBoxes)) {
        const bool of_a = box < kABoxes;
        const Route route = row_at(of_a, all, present ? row : 0);
        const int column = (of_a ? tile.row : tile.column - kRows) + box * hopper::kBoxSide +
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

  const bool by_words_ = kBoxes || aligned();
  const View a_ = args_.view(desc().a);
  const View b_ = args_.view(desc().b);
  const bool looks_up_a_ = kBoxes || wave::lane() < kWarpRoutes;
  const uint32_t token_words_ = (looks_up_a_ ? a_.strides.outer : b_.strides.outer) / sizeof(Word);
  const uint32_t choice_words_ = (looks_up_a_ ? a_.strides.inner : b_.strides.inner) / sizeof(Word);
};

}  // namespace tilemoe::gemm
