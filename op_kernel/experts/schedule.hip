// The launches that make the GEMMs' schedule: they cut each expert's routes into row tiles.
#include "op_kernel/gemm/args.h"
#include "op_kernel/gemm/register.h"
#include "op_kernel/routing/general_router.h"
#include "op_kernel/routing/sort.h"
#include "tiling/experts/launches.h"

namespace tilemoe::experts {
namespace {

using namespace gemm;

__device__ sorting::Routes routes_of(const KernelArgs& args, const Routing& routing) {
  const View ids = args.rows(routing.ids);
  const int shift = routing.ids.itemsize == 8 ? 3 : 2;
  return {.ids = {ids.data, ids.strides.outer >> shift, ids.strides.inner >> shift},
          .map = reinterpret_cast<const int32_t*>(args.view(routing.map).data)};
}

TILEMOE_KERNEL(sorting::kThreads)
void count(TILEMOE_IN Arguments arguments, TILEMOE_IN ScheduleTiling tiling,
           TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  sorting::count_share(tiling.sort, routes_of(args, tiling.schedule.routing), context.workspace);
}

TILEMOE_KERNEL(sorting::kThreads)
void scan(TILEMOE_IN Arguments /*arguments*/, TILEMOE_IN ScheduleTiling tiling,
          TILEMOE_IN Context context) {
  grid::take_turn();
  sorting::scan_table(tiling.sort, context.workspace);
}

// The sort's last stage. The last block lists the row tiles.
__device__ inline void place_routes(const KernelArgs& args, const ScheduleTiling& tiling,
                                    const Context& context) {
  const Schedule& schedule = tiling.schedule;
  const sorting::Sort sort(tiling.sort, routes_of(args, schedule.routing), context.workspace);
  sort.place(
      [&](int32_t index, int expert, int32_t rank) {
        const uint32_t position = sort.run(expert).start + rank;
        args.scratch(schedule.order)[position] = index;
        const bool here = expert < schedule.experts;  // A map may name an expert past the last.
        args.route_weight(index) = {args.topk_weight(args.route(index)), here, position};
      },
      [&](int32_t index) { args.route_weight(index) = {0, false}; });
  if (block::index() + 1 < block::count()) return;
  const auto tiles_of = [&](int expert) {
    return schedule.tile_rows.quotient(sort.run(expert).count + schedule.tile_rows.value - 1);
  };
  const int32_t tiles =
      sorting::prefix_sums(tiling.sort, schedule.experts, tiles_of, [&](int expert, int32_t first) {
        const auto [start, count] = sort.run(expert);
        for (const int i : one_by_one(tiles_of(expert)))
          args.list(first + i, {expert, start, count, first});
      });
  if (block::thread() == 0) args.close_list(tiles);
}

TILEMOE_KERNEL(sorting::kThreads)
void place(TILEMOE_IN Arguments arguments, TILEMOE_IN ScheduleTiling tiling,
           TILEMOE_IN Context context) {
  grid::take_turn();
  place_routes(KernelArgs(arguments, tiling.schedule, context), tiling, context);
}

// Top-k, a token to a wave, with the code and the bits of the top-k ops.
template <class Bias>
__device__ void choose_routes(const KernelArgs& args, const Choice& choice,
                              const Routing& routing) {
  const router::Tiling& tiling = choice.router;
  const View logits = args.view(choice.logits.values);
  const router::Router<float, Bias> router(
      tiling, {logits.at(0), logits.strides.outer / int64_t{sizeof(float)}},
      args.view(choice.logits.bias).data);
  router.write(router.choose().as_tiled(), {args.view(routing.weights).at<float>(0), tiling.topk},
               {args.view(routing.ids).at<int32_t>(0), tiling.topk});
}

__device__ inline void choose_general_routes(const KernelArgs& args, const Choice& choice,
                                             const Routing& routing) {
  const auto strided = [&](const Operand& operand) {
    const View view = args.view(operand);
    const int shift = lowest_bit(static_cast<uint32_t>(operand.itemsize));
    return Strided<const void>{view.data, view.strides.outer >> shift, view.strides.inner >> shift};
  };
  const Logits& in = choice.logits;
  const router::GeneralRouter router(
      choice.router, {strided(in.values), args.view(in.bias).data, args.view(in.expert_scale).data,
                      strided(in.given_ids), args.view(in.token_ids).data,
                      reinterpret_cast<const bool*>(args.view(in.padding).data),
                      reinterpret_cast<const int32_t*>(args.view(in.num_tokens).data)});
  const auto [expert, weight] = router.route();
  if (!router.writes()) return;
  *args.view(routing.weights).at<float>(router.token(), wave::lane()) = weight;
  *args.view(routing.ids).at<int32_t>(router.token(), wave::lane()) = expert;
}

// With kPlaces the grid is one block, which goes on to sort the routes in the same shared memory.
template <bool kPlaces, bool kGeneral = false>
TILEMOE_KERNEL(kPlaces ? sorting::kThreads : router::kMaxThreads)
void choose(TILEMOE_IN Arguments arguments, TILEMOE_IN ScheduleTiling tiling,
            TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  if constexpr (kGeneral) {
    choose_general_routes(args, tiling.choice, tiling.schedule.routing);
  } else if (args.view(tiling.choice.logits.bias)) {
    choose_routes<float>(args, tiling.choice, tiling.schedule.routing);
  } else {
    choose_routes<void>(args, tiling.choice, tiling.schedule.routing);
  }
  if constexpr (kPlaces) {
    block::sync();
    place_routes(args, tiling, context);
  }
}

// Turns moe_sorting's lists back into ids and weights. Sorting those again is cheap, frees the
// tiles from the lists' block size and padding, and shows which routes the lists leave out.
TILEMOE_KERNEL(kHelperThreads)
void unsort(TILEMOE_IN Arguments arguments, TILEMOE_IN ScheduleTiling tiling,
            TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const Schedule& schedule = tiling.schedule;
  const Lists& lists = tiling.lists;
  const View ids = args.view(schedule.routing.ids);
  if (context.part == 0) {
    for (const int i : grid::by_thread(schedule.tokens * schedule.choices.value))
      ids.at<int32_t>(0)[i] = sorting::kUnrouted;
    if (block::count() > 1) return;
    block::sync();
  }
  const int32_t length = least(*args.view(lists.length).at<int32_t>(0), lists.capacity);
  for (const int i : grid::by_thread(length)) {
    const uint32_t name = *args.view(lists.routes).at<uint32_t>(i);
    const int token = name & 0xffffff;
    const int choice = name >> 24;
    if (token >= schedule.tokens || choice >= schedule.choices.value) continue;
    *ids.at<int32_t>(token, choice) =
        *args.view(lists.experts).at<int32_t>(lists.block_size.quotient(i));
    *args.view(schedule.routing.weights).at<float>(token, choice) =
        args.view(lists.weights).value(i, 0, 1);
  }
}

// Lists the row tiles from counts, for rows that are already by expert. A lane takes an expert, and
// the block's waves share its tiles. Counts are clamped to the rows that there are.
TILEMOE_KERNEL(kHelperThreads)
void cut(TILEMOE_IN Arguments arguments, TILEMOE_IN ScheduleTiling tiling,
         TILEMOE_IN Context context) {
  grid::take_turn();
  const KernelArgs args(arguments, tiling.schedule, context);
  const Schedule& schedule = tiling.schedule;
  const View counts = args.view(schedule.routing.ids);
  const int32_t tile_rows = schedule.tile_rows.value;
  const int32_t capacity = schedule.choices.value;
  int64_t routes_before = 0;
  int32_t tiles_before = 0;
  for (const int base : Stride<int>{0, schedule.experts, wave::kSize}) {
    const int expert = base + wave::lane();
    const int32_t given = expert < schedule.experts ? *counts.at<int32_t>(expert) : 0;
    int32_t count = least(greatest(given, 0), capacity);
    int64_t start = int64_t{expert} * capacity;
    if (schedule.routing.source == Source::kPacked) {
      const int64_t end = routes_before + wave::inclusive_sum(int64_t{count});
      routes_before = wave::broadcast(end, wave::kSize - 1);
      start = least<int64_t>(end - count, capacity);
      count = least<int64_t>(end, capacity) - start;
    }
    const int32_t tiles = schedule.tile_rows.quotient(count + tile_rows - 1);
    const int32_t end = tiles_before + wave::inclusive_sum(tiles);
    tiles_before = wave::broadcast(end, wave::kSize - 1);
    const Run run{expert, static_cast<int32_t>(start), count, end - tiles};
    for (const int i : block::by_wave(tiles)) args.list(run.first_tile + i, run);
  }
  if (block::thread() == 0) args.close_list(tiles_before);
}

// After that, gives those rows what the sort gives routes: a weight, and whether each is in use.
TILEMOE_KERNEL(kHelperThreads)
void mark_routes(TILEMOE_IN Arguments arguments, TILEMOE_IN ScheduleTiling tiling,
                 TILEMOE_IN Context context) {
  grid::take_turn();
  const Schedule& schedule = tiling.schedule;
  const KernelArgs args(arguments, schedule, context);
  const int tiles = args.tile_count();
  const Run last = tiles > 0 ? args.run(tiles - 1) : Run{};
  for (const int index : grid::by_thread(args.last_route().index + 1)) {
    const Route route = args.route(index);
    const int used = schedule.routing.source == Source::kPadded
                         ? *args.view(schedule.routing.ids).at<int32_t>(route.token)
                         : last.first + last.rows;
    const bool routed = route.choice < used;
    args.route_weight(index) = {routed ? args.topk_weight(route) : 0, routed};
  }
}

const RegisterForEveryKey kScheduleKernels({
    {sorting::kCount, kernel_entry<count>()},
    {sorting::kScan, kernel_entry<scan>()},
    {sorting::kPlace, kernel_entry<place>()},
    {kUnsort, kernel_entry<unsort>()},
    {kChoose, kernel_entry<choose<false>>()},
    {kChooseAndPlace, kernel_entry<choose<true>>()},
    {kChooseGeneral, kernel_entry<choose<false, true>>()},
    {kChooseGeneralAndPlace, kernel_entry<choose<true, true>>()},
    {kCut, kernel_entry<cut>()},
    {kMarkRoutes, kernel_entry<mark_routes>()},
});

}  // namespace
}  // namespace tilemoe::experts
