// The sum of a token's routes, beside a second GEMM that writes y by slabs (tiling/gemm/slabs.h).
// Its bits are those of sum_rows.hip.
//
// The launch starts early (PDL), on the cores that the GEMM leaves, and takes the others as the
// GEMM ends. Its blocks are in the order of the columns.
//
//   GEMM   Once a work tile is stored, the setup warp adds 1 to its slab's count, with a release.
//   sum    A block waits for that count to be full, with an acquire, in place of the PDL wait. It
//          discards what it has read, so that L2 never writes it back.
//
// The launch starts only when every block of the GEMM has, so the counts do fill. A block that
// finds one late all the same makes the PDL wait. Block 0 makes it in any case, so that the next
// launch is admitted only after the GEMM. A full slab also shows that the first GEMM has read all
// of x, which `out` may overwrite. The launch that lists the row tiles zeroes the counts.
#include "op_kernel/platform/has_hopper.h"

#if TILEMOE_HAS_HOPPER

#include "op_kernel/gemm/args.h"
#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/platform/hopper.h"
#include "op_kernel/routing/stream.h"
#include "tiling/experts/launches.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

constexpr int kSlabColumns = wave::kSize * kVector;  // A word of each row for each lane.
static_assert(kSlabColumns == config_of(kHopperWide).tile.b_rows &&
              kSlabColumns == config_of(kHopperTall).tile.b_rows);

__device__ inline void await_slab(const KernelArgs& args, int slab) {
  constexpr int kMostPolls = 4096;
  const int row_tiles = args.tile_count();
  for ([[maybe_unused]] const int poll : one_by_one(kMostPolls)) {
    if (hopper::load_acquire(args.stored_tiles(slab)) == row_tiles) return;
  }
  grid::await_previous();
}

// Lane i looks up route i of the block's tokens. Their rows go through shared memory, which has
// room for twice as many as registers: beside the GEMM, a core gets bandwidth by its bytes in
// flight.
template <class T>
TILEMOE_KERNEL(wave::kSize)
void sum_slabs(TILEMOE_IN Arguments arguments, TILEMOE_IN SlabSumTiling tiling,
               TILEMOE_IN Context context) {
  grid::acquire_earlier();
  const KernelArgs args(arguments, tiling.schedule, context);
  const int choices = tiling.schedule.choices.value;
  const int slab = tiling.slab_blocks.quotient(block::index());
  // Tokens that an earlier chunk finished are skipped: with out=x, their input is gone.
  const int first_token =
      args.repeated_tokens() + tiling.slab_blocks.remainder(block::index()) * tiling.block_tokens;
  const int tokens = least(tiling.schedule.chunk_tokens - first_token, tiling.block_tokens);
  const int routes = tokens * choices;
  RouteWeight own{};
  if (wave::lane() < routes) own = args.route_weight(first_token * choices + wave::lane());
  const auto routed = static_cast<uint32_t>(wave::ballot(own.routed));
  const float own_weight = !own.routed ? streaming::kNoWeight : tiling.weighted ? own.weight : 1;
  const uint32_t row_words = tiling.columns / kVector;
  const uint32_t own_row = own.routed ? own.position * row_words : 0;

  const Word* y = args.view(tiling.in).at<Word>(0) + slab * wave::kSize;
  const int words = least(tiling.columns - slab * kSlabColumns, kSlabColumns) / kVector;
  const Word* from = y + least(wave::lane(), words - 1);
  Word* terms = static_cast<Word*>(block::shared_base()) + wave::lane();  // [routes, lanes]
  const View out = args.rows(tiling.out);

  await_slab(args, slab);
  grid::outlast_previous();
  grid::admit_next();
  for (int route = 0; route < routes; ++route) {
    hopper::gather_word(shared_address(terms + route * wave::kSize),
                        from + wave::shuffle(own_row, route), (routed >> route & 1) != 0);
  }
  commit_copies();
  await_copies(0);
  wave::sync();
  if (own.routed)
    discard_bytes(reinterpret_cast<const std::byte*>(y + own_row), words * int{sizeof(Word)});

  for (const int token : one_by_one(tokens)) {
    Floats<T> sum{};
    for (int route = token * choices; route < (token + 1) * choices; ++route) {
      sum.add_scaled(wave::shuffle(own_weight, route),
                     Floats<T>::unpack(terms[route * wave::kSize]));
    }
    uint16_t* to = out.at<uint16_t>(first_token + token) + slab * kSlabColumns;
    if (wave::lane() < words) write_word(to + wave::lane() * kVector, kVector, sum.pack());
  }
}

RegisterForKey register_slab_sums(int32_t key) {
  return {key,
          {{kSumSlabsFp16, kernel_entry<sum_slabs<Half>>()},
           {kSumSlabsBf16, kernel_entry<sum_slabs<BFloat16>>()}}};
}

const RegisterForKey kSlabSumKernels[] = {register_slab_sums(kHopperWide),
                                          register_slab_sums(kHopperTall)};

}  // namespace
}  // namespace tilemoe::experts

#endif
