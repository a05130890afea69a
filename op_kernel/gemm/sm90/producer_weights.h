// The wave of a Hopper block that chooses its items, and has the copy engine fetch their weights.
#pragma once

#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/gemm/sm90/tma.h"

namespace tilemoe::experts {

template <int32_t kKey>
class Driver {
 public:
  __device__ Driver(const Job& job, const Product& product, const Pipe<kKey>& pipe)
      : job_(job), product_(product), pipe_(pipe), aligned_(is_aligned(job, product)) {}

  __device__ void run() {
    const auto await_routes = [late = product_.lead != Lead::kWeights] {
      if (late) grid::await_previous();
    };
    // The count of lone routes is known beforehand, so they wait only where the id is read.
    if (!job_.is_lone()) await_routes();
    const Items items(job_, product_);
    Turn stage{pipe_.stages()};
    int index = block::index();
    for (Turn set{Pipe<kKey>::kSets};; set.advance()) {
      const Item item =
          index < items.count() ? items.at(index, await_routes) : Item{{.rows = kNoRows}};
      pipe_.done(set.place).wait(set.parity ^ 1);
      if (wave::lane() == 0) pipe_.item(set.place) = item;
      Pipe<kKey>::leave(pipe_.posted(set.place));

      const int rows = agreed(item.tile.rows);
      if (rows == kNoRows) break;
      const int steps = agreed(rows > 0 ? product_.steps : 0);
      const int early_steps = greatest(steps - pipe_.stages(), 0);
      const int row = agreed(item.tile.expert * maps_.rows_per_expert() + item.column);
      pipe_.mapped().wait(0);
      fetch(row, {0, early_steps, 1}, stage);
      // The ticket travels during the last steps. Any sooner, items would start out of order.
      const int ticket = job_.listed() && wave::lane() == 0 ? job_.draw_ticket() : index;
      fetch(row, {early_steps, steps, 1}, stage);
      index = agreed(ticket) + block::count();
    }
    grid::await_previous();
  }

 private:
  static constexpr int kRows = Pipe<kKey>::kRows;
  static constexpr int kBoxRows = Maps<kKey>::kBoxRows;

  __device__ const Layer& layer() const { return product_.layer; }

  // Rows past the last column are those of the next part or expert, or zeros. Nothing is kept of
  // them.
  __device__ void fetch(int row, Stride<int> steps, Turn& stage) const {
    for (const int step : steps) {
      pipe_.empty(stage.place).wait(stage.parity ^ 1);
      const hopper::Barrier full = pipe_.full(stage.place);
      std::byte* to = Pipe<kKey>::row(stage.place, kRows);
      if (hopper::elected()) {
        full.arrive_expecting(aligned_ ? 2 * kBoxRows * kStepBytes : 0);
        if (aligned_) {
          hopper::copy_box(to, first_map_, step * kStepBytes, row, full, evict_first_);
          hopper::copy_box(to + kBoxRows * kStepBytes, second_map_, step * kStepBytes,
                           row + to_second_, full, evict_first_);
        }
      }
      wave::sync();
      stage.advance();
    }
  }

  const Job job_;
  const Product& product_;
  const Pipe<kKey>& pipe_;
  const bool aligned_;
  const Maps<kKey> maps_{job_, product_, pipe_};
  const std::byte* const first_map_ = agreed(maps_[0]);
  const std::byte* const second_map_ = agreed(maps_[maps_.count() - 1]);
  const bool evict_first_ = agreed(pipe_.staging().evict_first ? 1 : 0) != 0;
  const int to_second_ = agreed(layer().gate == Gate::kNone     ? kBoxRows
                                : layer().gate == Gate::kHalves ? layer().columns
                                                                : 0);
};

}  // namespace tilemoe::experts
