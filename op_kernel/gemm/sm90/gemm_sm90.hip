// The grouped product on Hopper's own instructions. pipeline.h has the protocol.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/sm90/consumer_narrow.h"
#include "op_kernel/gemm/sm90/consumer_wide.h"
#include "op_kernel/gemm/sm90/producer_rows.h"
#include "op_kernel/gemm/sm90/producer_weights.h"

namespace tilemoe::experts {
namespace {

template <int32_t kKey>
__device__ void take_notes(const Job& job, const Product& product, const Pipe<kKey>& pipe) {
  for (Turn set{pipe.kSets};; set.advance()) {
    pipe.posted(set.place).wait(set.parity);
    const Item item = pipe.item(set.place);
    if (item.tile.rows == kNoRows) break;
    const Notes notes = pipe.notes(job, product, set.place);
    for (const int i : wave::by_lane(item.tile.rows > 0 ? notes.count() : 0))
      notes.take(job, product, item, i);
    pipe.noted(set.place).arrive();
  }
  grid::await_previous();
}

template <class Tile>
__device__ void take_items(const Job& job, const Product& product,
                           const typename Tile::Feed& pipe) {
  grid::await_previous();
  job.share_lone_routes(pipe.kMultipliers);
  Turn stage{pipe.stages()};
  for (Turn set{pipe.kSets};; set.advance()) {
    const Notes notes = pipe.notes(job, product, set.place);
    pipe.posted(set.place).wait(set.parity);
    const int rows = agreed(pipe.item(set.place).tile.rows);
    if (rows == kNoRows) return;
    Tile tile(product, pipe, rows);
    if (rows > 0) tile.accumulate(stage);
    pipe.noted(set.place).wait(set.parity);
    tile.write(notes, set.place);
    pipe.leave(pipe.done(set.place));
  }
}

// The wide block has a core to itself, and its feeders give up registers for the others' sums. The
// narrow one is compiled for four times its threads, so that the next launches find registers
// beside it.
template <int32_t kKey, class Tile>
TILEMOE_KERNEL((Pipe<kKey>::kMultipliers + kFeeders) * (kKey == kHopperWide ? 1 : 4))
void multiply(TILEMOE_IN Arguments arguments, TILEMOE_IN Tiling tiling,
              TILEMOE_IN Context context) {
  if constexpr (hopper::kInstructions) {
    constexpr int kAtLaunch = 168;
    const Pipe<kKey> pipe(tiling.staging);
    pipe.open();
    const Job job(arguments, tiling, context);
    const Product& product = tiling.products[context.part];
    if (const int feeder = agreed(wave::index()) - pipe.kMultipliers / wave::kSize; feeder >= 0) {
      if constexpr (kKey == kHopperWide) hopper::keep_registers<56, kAtLaunch>();
      if (feeder < kGatherers / wave::kSize) {
        Gatherer<kKey>(job, product, pipe).run();
      } else if (feeder == kGatherers / wave::kSize) {
        Driver<kKey>(job, product, pipe).run();
      } else {
        Maps<kKey>(job, product, pipe).write();
        take_notes(job, product, pipe);
      }
    } else {
      if constexpr (kKey == kHopperWide) hopper::keep_registers<224, kAtLaunch>();
      take_items<Tile>(job, product, pipe);
    }
  } else {
    hopper::unavailable();
  }
}

const RegisterFamily kHopperNarrowKernel(kHopperNarrow, kHopperNarrow,
                                         {{kMultiply,
                                           kernel_entry<multiply<kHopperNarrow, NarrowTile>>()}});
const RegisterFamily kHopperWideKernel(
    kHopperWide, kHopperWide,
    {{kMultiply, kernel_entry<multiply<kHopperWide, WideTile<false>>>()},
     {kMultiplyScaled, kernel_entry<multiply<kHopperWide, WideTile<true>>>()}});

}  // namespace
}  // namespace tilemoe::experts

#endif
