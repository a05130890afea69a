// Scratch for the expected load, and right results for any.
//
// The rows that a rank has received go through its experts in rounds, each of which takes as many
// rows as have no more routes than the scratch holds. The host cannot know the load, so it launches
// the rounds that the worst would need, and most of them find no rows.
//
// Rounds go from the last row to the first. The ops of a round take all rows up to its end, so
// those before its beginning are hidden from them, by complementing their sources. Such a row sums
// to zero, which its own round then overwrites.
#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/loops.h"
#include "tiling/layer/moe_layer.h"

namespace tilemoe::ops::moe_layer {
namespace {

class Rounds {
 public:
  __device__ Rounds(const NextRoundTiling& tiling, const Context& context)
      : tiling_(tiling),
        context_(context),
        received_(as_global(tiling.in_window ? context.window : context.workspace)) {}

  __device__ void advance() const {
    Round& shared_round = *tiling_.round.in(context_.workspace);
    const bool first = context_.round == 0;
    const int32_t end =
        first ? least(*tiling_.rows.in(context_.workspace), tiling_.most_rows) : shared_round.begin;
    const int32_t routes = first ? all_routes() : shared_round.routes_left;
    const Round round = routes <= tiling_.capacity ? Round{end, 0, 0} : as_many_as_fit(end, routes);

    // The first round hides the rows of all the others, and each of those shows its own.
    const Range toggled = first ? Range{0, round.begin} : Range{round.begin, end};
    int32_t* sources = tiling_.sources.in(received_);
    for (const int i : block::by_thread(toggled.end - toggled.begin))
      sources[toggled.begin + i] = ~sources[toggled.begin + i];
    block::sync();  // Every thread has read the last round.
    if (block::thread() == 0) shared_round = round;
  }

 private:
  __device__ int32_t all_routes() const {
    int32_t routes = 0;
    for (const int expert : wave::by_lane(tiling_.local_experts))
      routes += tiling_.routes_per_expert.in(context_.workspace)[expert];
    return wave::sum(routes);
  }

  __device__ int32_t routes_of(int row) const {
    const Ids ids{{tiling_.ids.in(received_), tiling_.topk, 1}, tiling_.wide_ids};
    int32_t routes = 0;
    for (const int k : one_by_one(tiling_.topk)) routes += ids(row, k) >= 0 ? 1 : 0;
    return routes;
  }

  // The sum of the earlier waves' values and the total, of a value that is equal within a wave.
  struct Sums {
    int32_t before = 0;
    int32_t total = 0;
  };

  __device__ Sums across_waves(int32_t value) const {
    int32_t* values = block::shared(tiling_.shared_sums);
    block::sync();
    if (wave::lane() == 0) values[wave::index()] = value;
    block::sync();
    const int32_t each = wave::lane() < wave::count() ? values[wave::lane()] : 0;
    return {wave::sum(wave::lane() < wave::index() ? each : 0), wave::sum(each)};
  }

  // Takes rows from `end` down, a thread's each at a time, until one does not fit.
  __device__ Round as_many_as_fit(int32_t end, int32_t routes) const {
    Round round{end, end, routes};
    for (bool more = true; more;) {
      const int row = round.begin - 1 - block::thread();
      const int32_t own = row >= 0 ? routes_of(row) : 0;
      const int32_t in_wave = wave::inclusive_sum(own);
      const int32_t through =
          across_waves(wave::broadcast(in_wave, wave::kSize - 1)).before + in_wave;
      const bool fits = row >= 0 && routes - round.routes_left + through <= tiling_.capacity;
      const int32_t rows = across_waves(count_bits(wave::ballot(fits))).total;
      round.begin -= rows;
      round.routes_left -= across_waves(wave::sum(fits ? own : 0)).total;
      more = rows == block::threads();
    }
    return round;
  }

  const NextRoundTiling& tiling_;
  const Context& context_;
  std::byte* received_;
};

TILEMOE_KERNEL(kRoundThreads)
void next_round(TILEMOE_IN Tensors /*t*/, TILEMOE_IN NextRoundTiling tiling,
                TILEMOE_IN Context context) {
  grid::take_turn();
  Rounds(tiling, context).advance();
}

const RegisterEarlyKernels kRoundKernels(kOp,
                                         {{kComposed, kernel_entry<next_round>(), kNextRound}});

}  // namespace
}  // namespace tilemoe::ops::moe_layer
