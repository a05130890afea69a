#include "tiling/exchange/internode/crossing.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <ranges>
#include <vector>

namespace tilemoe::internode {
namespace {

// Divides the window's bodies for rounds of `tokens` tokens. Returns the bytes that they take.
int64_t divide_bodies(Tiling& tiling, int64_t tokens) {
  const int64_t nodes = tiling.nodes;
  const int64_t row_bytes = tiling.combines ? tiling.sum_pieces.row_bytes : 0;
  Arena arena(kFrameAlignment);
  arena.add<std::byte>(tiling.window.bodies.offset);

  const auto add_leg = [&](Direction direction, int64_t bytes) {
    Leg& leg = tiling.legs[direction] = tiling.window.leg(direction, nodes);
    leg.pitch = round_up(bytes, kFrameAlignment);
    leg.out = arena.add<std::byte>(nodes * leg.pitch);
    leg.in = arena.add<std::byte>(nodes * leg.pitch);
  };
  add_leg(kOutward, tiling.table_bytes + tokens * tiling.entry.bytes);
  add_leg(kBack, tokens * (tiling.invariant ? tiling.depth : 1) * row_bytes);
  tiling.landing =
      arena.add<std::byte>(tiling.invariant ? 0 : nodes * tokens * tiling.depth * row_bytes);
  tiling.places = arena.add<int32_t>(tokens * tiling.topk);
  return arena.size() - tiling.window.bodies.offset;
}

// The fewest rounds that fit, all of one size.
void cut_into_rounds(Tiling& tiling) {
  const int64_t room = tiling.window.bodies.bytes;
  int64_t fits = 0;
  for (int64_t too_many = tiling.frame_tokens + 1; fits + 1 < too_many;) {
    const int64_t tokens = (fits + too_many) / 2;
    (divide_bodies(tiling, tokens) <= room ? fits : too_many) = tokens;
  }
  if (fits == 0) {
    refuse("a round needs frames of ", divide_bodies(tiling, 1),
           " bytes, but the group's frame_bytes is ", room);
  }
  tiling.rounds = static_cast<int32_t>(ceil_div(tiling.frame_tokens, fits));
  tiling.round_tokens = ceil_div(tiling.frame_tokens, tiling.rounds);
  divide_bodies(tiling, tiling.round_tokens);
}

struct Stop {
  Stage stage;
  Direction direction = kOutward;
};

std::vector<Stop> round_of(const Tiling& tiling) {
  if (tiling.form == Form::kNoRows) return {{kPackCounts}, {kSwap}, {kMeet}, {kFetchCounts}};
  if (tiling.combines) {
    return {{kLayOut},    {kSwap},        {kMeet},       {kReturnRows},
            {kSumOnNode}, {kSwap, kBack}, {kSumAtOrigin}};
  }
  const Stage pack = tiling.encoding.scheme == Scheme::kNone ? kPack : kPackQuantised;
  return {{kLayOut}, {pack}, {kSwap}, {kMeet}, {kFetch}};
}

int32_t blocks_of(Stage stage, const Tiling& tiling) {
  const int32_t blocks = tiling.link.signature[kFieldBlocks];
  if (stage == kLayOut) return std::min(blocks, tiling.nodes);
  const bool alone =
      stage == kSwap || stage == kMeet || stage == kPackCounts || stage == kEndDeferred;
  return alone ? 1 : blocks;
}

// The announce step ends with the first round's kMeet, when the counts are known. The transfer step
// is all the rest, but in the low-latency mode, where the finish step has what follows the last
// swap.
void divide_into_steps(uint32_t steps, const Tiling& tiling, std::vector<Stop>& stops,
                       Crossing& crossing) {
  const bool low_latency = tiling.form != Form::kNoRows && tiling.form != Form::kRows;
  const bool defers = low_latency && (steps & kFinish) == 0;
  const auto last_swap = std::ranges::find(stops | std::views::reverse, kSwap, &Stop::stage);
  const size_t after_swap = stops.end() - last_swap.base();
  if (defers) stops.insert(last_swap.base(), {kEndDeferred});

  const size_t all = stops.size() * tiling.rounds;
  const size_t sent = low_latency ? all - after_swap : all;
  const size_t met = std::ranges::find(stops, kMeet, &Stop::stage) - stops.begin() + 1;
  const std::array<size_t, 4> starts{0, std::min(met, sent), sent, all};
  crossing.begin = starts.at(std::countr_zero(steps));
  crossing.end = starts.at(std::bit_width(steps));
  crossing.deferred = defers ? sent - 2 : all;
}

}  // namespace

Tiling& start_tiling(Plan& plan, Collective op, uint32_t steps, int64_t blocks) {
  const GroupShape& group = *plan.group;
  Tiling& tiling = plan.make_tiling<Tiling>();
  plan.steps = steps;
  tiling.link = link_of(node_of(group), op, kTransfer | kFinish);
  tiling.link.signature[kFieldBlocks] = exchange_blocks(group, blocks);
  tiling.window = FrameWindow::of(group);
  tiling.exact = group.exact;
  tiling.rank = group.rank;
  tiling.rank_size = group.rank_size;
  tiling.node = group.rank / group.node_size;
  tiling.nodes = group.rank_size / group.node_size;
  return tiling;
}

void finish_plan(Plan& plan, Tiling& tiling, Crossing crossing) {
  cut_into_rounds(tiling);
  if (tiling.combines && !tiling.dense_x && tiling.rounds > 1)
    tiling.sums =
        plan.workspace.add<std::byte>(int64_t{tiling.tokens} * tiling.sum_pieces.row_bytes);

  std::vector<Stop> stops = round_of(tiling);
  divide_into_steps(plan.steps, tiling, stops, crossing);
  plan.rounds = tiling.rounds;
  plan.crossing = std::make_shared<Crossing>(crossing);

  const int32_t threads = exchange_threads(plan.platform);
  const int64_t wave_sums = threads / plan.platform.wave * int64_t{sizeof(int32_t)};
  for (const auto [stage, direction] : stops) {
    // Only kMeet posts headers, so it alone has a Link that announces.
    if (stage == kMeet) (plan.make_tiling<Tiling>() = tiling).link.steps = kAnnounce;
    plan.launches.push_back({stage, blocks_of(stage, tiling), threads, wave_sums, direction});
    if (stage == kMeet) plan.make_tiling<Tiling>() = tiling;
  }
}

}  // namespace tilemoe::internode
