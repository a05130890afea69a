// The wave of a Hopper block that chooses its items, and has the copy engine fetch their weights.
#pragma once

#include "op_kernel/experts/hopper_pipe.h"

namespace tilemoe::experts {

template <int32_t kKey>
class Driver {
 public:
  __device__ Driver(const Job& job, const Product& product, const Pipe<kKey>& pipe)
      : job_(job), product_(product), pipe_(pipe), aligned_(is_aligned(job, product)) {}

  __device__ void run() {
    if (product_.lead == Lead::kNothing) grid::await_previous();
    if (aligned_) write_maps();
    if (product_.lead == Lead::kMaps) grid::await_previous();

    const Items items(job_, product_);
    Turn stage{pipe_.stages()};
    int index = block::index();
    for (Turn set{Pipe<kKey>::kSets};; set.advance()) {
      const Item item = index < items.count() ? items[index] : Item{{.rows = kNoRows}};
      pipe_.done(set.place).wait(set.parity ^ 1);
      if (wave::lane() == 0) pipe_.item(set.place) = item;
      Pipe<kKey>::leave(pipe_.posted(set.place));

      const int rows = agreed(item.tile.rows);
      if (rows == kNoRows) break;
      const int steps = agreed(rows > 0 ? product_.steps : 0);
      const int early_steps = greatest(steps - pipe_.stages(), 0);
      const int row = agreed(item.tile.expert * map_rows() + item.column);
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
  static constexpr int kBoxRows = Pipe<kKey>::kChannels / 2;  // Gates, or ups.

  __device__ const Layer& layer() const { return product_.layer; }
  __device__ int interleaving() const { return layer().gate == Gate::kInterleaved ? 2 : 1; }

  __device__ std::byte* map(int index) const {
    std::byte* maps = job_.scratch(pipe_.staging().maps);
    const auto slack = -reinterpret_cast<uintptr_t>(maps) % kMapBytes;
    return maps + slack + (4 * block::index() + 2 * job_.part() + index) * kMapBytes;
  }

  // To the copy engine the weights are all experts' rows in one run. Interleaved, they are two
  // runs: map 0 has the gates and map 1 the ups.
  __device__ int map_rows() const {
    return layer().gate == Gate::kHalves ? 2 * layer().columns : layer().columns;
  }

  __device__ void write_maps() const {
    const View weights = job_.view(layer().weights);
    for (const int index : one_by_one(interleaving())) {
      hopper::write_map(map(index), pipe_.map_scratch(), pipe_.staging().blank_map[wave::lane()],
                        {.data = weights.at(0, index),
                         .pitch = static_cast<uint64_t>(weights.strides.inner * interleaving()),
                         .bytes = static_cast<uint32_t>(layer().row_bytes()),
                         .count = static_cast<uint32_t>(job_.experts() * map_rows()),
                         .box_rows = kBoxRows});
    }
  }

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
  const std::byte* const first_map_ = agreed(map(0));
  const std::byte* const second_map_ = agreed(map(interleaving() - 1));
  const bool evict_first_ = agreed(pipe_.staging().evict_first ? 1 : 0) != 0;
  const int to_second_ = agreed(layer().gate == Gate::kNone     ? kBoxRows
                                : layer().gate == Gate::kHalves ? layer().columns
                                                                : 0);
};

}  // namespace tilemoe::experts
