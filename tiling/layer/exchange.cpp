#include "tiling/layer/exchange.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "generated/ll_combine.h"
#include "tiling/exchange/low_latency_window.h"
#include "tiling/layer/parts.h"
#include "tiling/layer/settings.h"

namespace tilemoe::ops::moe_layer {
namespace {

// Or the ranks, if those are more. With no limit, a small cap would take longer to launch than
// peers wait.
constexpr int64_t kMostRounds = 64;

// Between nodes, what a pass's rows may take, unless max_workspace is set. By rank, the experts
// have scratch besides.
constexpr int64_t kPassBytes = int64_t{1} << 30;
constexpr int64_t kLowLatencyPassBytes = 2 * kPassBytes;
constexpr int64_t kInvariantPassBytes = 4 * kPassBytes;

int64_t checked_bound(const Call& call) {
  const int64_t bound = call.token_bound == 0 ? call.max_tokens : call.token_bound;
  const int64_t most = std::max(call.max_tokens, call.ll_max_tokens);
  if (bound < 0 || bound > most)
    refuse("max_tokens is ", bound, ", but the group holds ", most, " (token_bound)");
  if (call.T > bound)
    refuse("x has ", call.T, " tokens, but max_tokens is ", bound, " (token_bound)");
  return std::max<int64_t>(bound, 1);
}

Settings settings_of(const Call& call) {
  uint32_t digest = 0;
  for (const double constant : {call.alpha, call.limit, call.gate_cap, call.up_cap}) {
    digest = (digest ^ std::bit_cast<uint32_t>(static_cast<float>(constant))) * 0x9e3779b1U;
    digest = (digest ^ digest >> 15) * 0x85ebca77U;
  }
  static_assert(static_cast<int32_t>(Activation::kSwigluSoftcap) < 32);
  return {call.invariant, call.overlap, call.weight_on_input, static_cast<uint8_t>(call.activation),
          static_cast<uint16_t>(digest >> 18)};
}

}  // namespace

struct Exchange::Received {
  Outputs got;
  int64_t rows;
  int64_t topk;
  int64_t expected_routes;

  Tokens tokens() const { return {got["recv_x"], got["recv_scales"]}; }
};

// A round's rows, packed by expert.
struct Exchange::Batch {
  Value round;
  Value slot_map;
  Value count;
  Tokens tokens;
};

Exchange::Exchange(Composer& composer, const Call& call, int64_t capacity)
    : c_(composer),
      call_(call),
      group_(*composer.plan().group),
      window_(WindowLayout::of(group_)),
      experts_(Experts::routed(composer, call)),
      bound_(checked_bound(call)),
      capacity_(capacity) {
  if (row_bytes() > group_.max_row_bytes) {
    refuse("rows return as ", call.D, ' ', name(call.Row), ", which is ", row_bytes(),
           " bytes, but the group holds ", group_.max_row_bytes);
  }
  // x is read after the last collective too, when a peer that runs ahead may fill the fixed slots.
  if (one_node())
    composer.plan().window_uses.push_back(LowLatencyWindow::of(group_).recv_x.for_no_tensor());
  if (call.choices > kMaxTopK) refuse("top-k is ", call.choices, ", more than ", kMaxTopK);
}

int64_t Exchange::expected(int64_t bound, int64_t own, int64_t topk) const {
  return std::max<int64_t>(most_rows(bound, own) * topk * call_.E / call_.all_experts, 1);
}

// Tokens go in several passes if the landing buffer cannot hold all their routes. See WindowLayout.
int64_t Exchange::passes(int64_t topk) const {
  const int64_t tokens = window_.route_landing().bytes / std::max<int64_t>(topk * row_bytes(), 1);
  return ceil_div(bound_, std::max<int64_t>(tokens, 1));
}

bool Exchange::returns_routes(int64_t topk) const {
  if (topk == 1 || !one_node()) return false;
  if (is_low_latency()) return call_.overlap;
  return call_.invariant || (call_.overlap && passes(topk) == 1);
}

NamedValues Exchange::sent(const Tokens& tokens, const Routes& routes) const {
  return {{"x", tokens.x},
          {"scales", tokens.scales},
          {"topk_ids", routes.ids},
          {"layer_id", c_.argument(call_.has_layer_id ? kLayerId : kRouter)}};
}

NamedAttrs Exchange::agreed() const {
  return {{"num_experts", call_.all_experts}, {"token_bound", bound_}};
}

void Exchange::run(const Tokens& tokens, const Routes& routes, const Value& y) const {
  GroupShape of_layer = group_;
  of_layer.layer_settings = settings_of(call_).word();
  c_.plan().group = &of_layer;
  choose_way(tokens, routes, y);
  c_.plan().group = &group_;
}

void Exchange::choose_way(const Tokens& tokens, const Routes& routes, const Value& y) const {
  if (!one_node()) return between_nodes(tokens, routes, y);
  if (is_low_latency() && returns_routes(routes.topk())) return by_slot(tokens, routes, y);
  if (is_low_latency()) return by_expert(tokens, routes, bound_, y);
  if (!returns_routes(routes.topk())) return by_rank(tokens, routes, bound_, y);
  const int64_t each = ceil_div(bound_, passes(routes.topk()));
  for (int64_t first = 0; first < bound_; first += each) {
    const int64_t count = std::clamp<int64_t>(call_.T - first, 0, each);
    c_.scope([&] {
      by_route({tokens.x.narrow(0, first, count), tokens.scales.narrow(0, first, count)},
               routes.of_tokens(first, count), each, y.narrow(0, first, count));
    });
  }
}

Outputs Exchange::dispatch_by_expert(const Tokens& tokens, const Routes& routes,
                                     int64_t bound) const {
  const int64_t rows = call_.rank_size * bound * routes.topk();
  if (one_node() && rows * row_bytes() > LowLatencyWindow::of(group_).combine_x.bytes) {
    refuse(call_.rank_size, " ranks × ", bound, " tokens × top-", routes.topk(), " need ", rows,
           " rows, but the group's ll_combine_rows is ", group_.ll_combine_rows);
  }
  return c_.call("ll_dispatch_by_expert", sent(tokens, routes),
                 agreed() | NamedAttrs{{"layout", "packed"}, {"capacity", rows}});
}

// A row returns for each route, and the origin sums them as one rank alone would.
void Exchange::by_expert(const Tokens& tokens, const Routes& routes, int64_t bound,
                         const Value& y) const {
  const int64_t own_routes = bound * routes.topk();
  const Outputs got = dispatch_by_expert(tokens, routes, bound);
  const Value results = in_window(LowLatencyWindow::of(group_).combine_x, call_.Row,
                                  {1, call_.rank_size * own_routes, call_.D});
  if (call_.E > 0) {
    experts_.run(c_, "fused_experts_by_expert", {got["recv_x"], got["recv_scales"]},
                 {{"count", got["count"].narrow(0, 0, call_.E)}}, {{"expected_rows", own_routes}},
                 results);
  }
  const int32_t pull =
      call_.Row == DType::kFloat16 ? ll_combine::kPullFloat16 : ll_combine::kPullBFloat16;
  c_.call("ll_combine",
          {{"x", results},
           {"token_slots", got["token_slots"]},
           {"recv_counts", got["recv_tokens"]},
           {"slot_map", got["slot_map"]},
           {"layout_range", got["layout_range"]},
           {"dispatch_id", got["dispatch_id"]},
           {"topk_weights", routes.weights},
           {"y", y}},
          {{"token_bound", bound_}, {"invariant", call_.invariant}}, one_node() ? pull : kAnyKey);
}

// The same, but the second GEMM sends the rows.
void Exchange::by_slot(const Tokens& tokens, const Routes& routes, const Value& y) const {
  const int64_t own_routes = bound_ * routes.topk();
  const int64_t rows = call_.rank_size * own_routes;
  const Outputs got = dispatch_by_expert(tokens, routes, bound_);
  const Landing landing(call_, LowLatencyWindow::of(group_).combine_x, bound_, routes.topk());
  if (call_.E > 0) {
    const Value addresses = landing.addresses(
        c_, {Arrived::kInSlots, call_.rank_size * call_.ll_max_tokens, {}, got["slot_map"], rows});
    experts_.run(c_, "fused_experts_by_expert", {got["recv_x"], got["recv_scales"]},
                 {{"count", got["count"].narrow(0, 0, call_.E)}, {kUnlisted, addresses}},
                 {{"expected_rows", own_routes}}, landing.y({1, rows, call_.D}));
  }
  landing.sum(c_, routes, false, y);
}

Exchange::Received Exchange::dispatch(const Tokens& tokens, const Routes& routes, int64_t bound,
                                      bool weighted) const {
  const int64_t own = tokens.x.shape[0];
  const int64_t rows = std::max<int64_t>(most_rows(bound, own), 1);
  const auto like = [&](const auto& buffer, const Value& value) {
    return value ? in_window(buffer, value.dtype, {rows, value.shape[1]}) : Value{};
  };
  const Value weights = weighted ? routes.weights : Value{};
  // The experts sort the ids in several reads, and after a timeout a late rank may still write to
  // the window. So they get a copy, unless address_routes makes one or a count of 0 hides them.
  const bool copies_ids = weighted && holds_worst(rows, routes.topk());
  const NamedValues rest{
      {"topk_weights", weights},
      {"recv_x", like(window_.recv_x, tokens.x)},
      {"recv_scales", like(window_.recv_scales, tokens.scales)},
      {"recv_topk_ids", copies_ids ? Value{} : like(window_.recv_topk_ids, routes.ids)},
      {"recv_topk_weights", like(window_.recv_topk_weights, weights)},
      {"recv_src", in_window(window_.recv_src, DType::kInt32, {rows})}};
  return {c_.call("dispatch", sent(tokens, routes) | rest,
                  agreed() | NamedAttrs{{"capacity", rows}, {"exact", is_exact()}}),
          rows, routes.topk(), expected(bound, own, routes.topk())};
}

// The same with no rows or scales, which are left to send_rows().
Exchange::Received Exchange::dispatch_routes(const Tokens& tokens, const Routes& routes,
                                             int64_t bound) const {
  Received received = dispatch({tokens.x.narrow(1, 0, 0), {}}, routes, bound, false);
  for (auto& [name, value] : received.got.values) {
    if (name == "recv_x") value = in_window(window_.recv_x, value.dtype, {received.rows, call_.D});
    if (name == "recv_scales" && tokens.scales) {
      value = in_window(window_.recv_scales, tokens.scales.dtype,
                        {received.rows, tokens.scales.shape[1]});
    }
  }
  return received;
}

// Each round packs some rows by expert, and calls `run(composer, batch)`.
// op_kernel/layer/rounds.hip says how.
template <class Run>
void Exchange::in_rounds(const Received& received, Run run) const {
  const Outputs& got = received.got;
  const int64_t worst = received.rows * received.topk;
  const int64_t least = worst / std::max(kMostRounds, call_.rank_size) + received.topk;
  const int64_t capacity = std::min(std::max(capacity_, least), worst);
  // A round stops short of the capacity only by the routes of the row that does not fit.
  const int64_t rounds = 1 + ceil_div(worst - capacity, capacity - received.topk + 1);
  c_.repeat(static_cast<int32_t>(rounds), [&](Composer& c) {
    Plan& plan = c.plan();
    const Value round = c.scratch(DType::kInt32, {sizeof(Round) / sizeof(int32_t)});
    const int32_t threads = std::min(kRoundThreads, plan.platform.max_threads);
    Arena shared(sizeof(int32_t));
    plan.make_tiling<NextRoundTiling>() = {
        .capacity = static_cast<int32_t>(capacity),
        .most_rows = static_cast<int32_t>(received.rows),
        .topk = static_cast<int32_t>(received.topk),
        .local_experts = static_cast<int32_t>(call_.E),
        .wide_ids = got["recv_topk_ids"].dtype == DType::kInt64,
        .in_window = one_node(),
        .ids = {got["recv_topk_ids"].offset},
        .sources = {got["recv_src"].offset},
        .rows = {got["recv_rows"].offset},
        .routes_per_expert = {got["recv_tokens_per_expert"].offset},
        .round = {round.offset},
        .shared_sums = shared.add<int32_t>(threads / plan.platform.wave),
    };
    plan.launches.push_back({kNextRound, 1, threads, shared.size()});

    // Results that stay on this rank overwrite the rows, which only the first GEMM reads.
    const DType sent = got["recv_x"].dtype;
    Value rows =
        c.scratch(returns_routes(received.topk) ? sent : call_.Row, {1, capacity, call_.D});
    rows.dtype = sent;
    const Outputs packed = c.call("convert_dispatch_output",
                                  {{"x", got["recv_x"]},
                                   {"scales", got["recv_scales"]},
                                   {"topk_ids", got["recv_topk_ids"]},
                                   {"src_pos", got["recv_src"]},
                                   {"total", round.narrow(0, 0, 1)},
                                   {"packed_x", rows}},
                                  {{"experts_per_rank", call_.E},
                                   {"rank_size", call_.rank_size},
                                   {"max_tokens", c.plan().group->max_tokens},
                                   {"layout", "packed"},
                                   {"capacity", capacity}});
    run(c, Batch{round, packed["slot_map"], packed["count"], {rows, packed["packed_scales"]}});
  });
}

// A token goes to each of its ranks, and the weighted sum of its routes there returns.
void Exchange::by_rank(const Tokens& tokens, const Routes& routes, int64_t bound,
                       const Value& y) const {
  const Received received = dispatch(tokens, routes, bound, true);
  const Outputs& got = received.got;
  const Value sums = in_window(window_.combine_x, call_.Row, {received.rows, call_.D});
  if (call_.E > 0 && holds_worst(received.rows, received.topk)) {
    // With scratch for every route, the GEMMs gather the rows where they have landed.
    experts_.run(c_, "fused_experts", received.tokens(),
                 {{"topk_ids", got["recv_topk_ids"]}, {"topk_weights", got["recv_topk_weights"]}},
                 {{"expected_routes", received.expected_routes}}, sums);
  } else if (call_.E > 0) {
    in_rounds(received, [&](Composer& c, const Batch& batch) {
      Value results = batch.tokens.x;
      results.dtype = call_.Row;
      experts_.run(c, "fused_experts_by_expert", batch.tokens, {{"count", batch.count}},
                   {{"expected_rows", received.expected_routes}}, results);
      c.call("convert_combine_input", {{"packed_x", results},
                                       {"slot_map", batch.slot_map},
                                       {"total", batch.round.narrow(0, 0, 1)},
                                       {"weights", got["recv_topk_weights"]},
                                       {"y", sums}});
    });
  }
  c_.call("combine",
          {{"x", sums},
           {"token_slots", got["token_slots_out"]},
           {"rank_counts", got["rank_counts_out"]},
           {"dispatch_id", got["dispatch_id_out"]},
           {"y", y}},
          {{"token_bound", bound_}, {"exact", is_exact()}});
}

// Between nodes the rows that arrive lie in the workspace, with room for all ranks' tokens. So the
// tokens go in passes, each as if on a group of fewer, whose frames are as much smaller. Ranks that
// differ in max_workspace may then differ in their frames, and are told so.
void Exchange::between_nodes(const Tokens& tokens, const Routes& routes, const Value& y) const {
  // By rank, a token has a row and a sum. By expert, each route has those and its activations. An
  // invariant layer goes by expert at any size, since an owner must not add two of a token's
  // routes.
  const bool few = is_by_expert();
  const int64_t route_bytes =
      call_.D * itemsize(tokens.x.dtype) + row_bytes() + call_.N * itemsize(call_.Row);
  const int64_t token_bytes = few ? routes.topk() * route_bytes : 2 * row_bytes();
  const int64_t budget = call_.max_workspace > 0 ? call_.max_workspace / 2
                         : is_low_latency()      ? kLowLatencyPassBytes
                         : few                   ? kInvariantPassBytes
                                                 : kPassBytes;
  const int64_t fit = budget / std::max<int64_t>(call_.rank_size * token_bytes, 1);
  const int64_t passes =
      std::min(ceil_div(bound_, std::max<int64_t>(fit, 1)), std::max(kMostRounds, call_.rank_size));
  const int64_t each = ceil_div(bound_, passes);
  GroupShape fewer = *c_.plan().group;
  fewer.exact = is_exact() && !is_low_latency();
  (few ? fewer.ll_max_tokens : fewer.max_tokens) = static_cast<int32_t>(each);
  const GroupShape* const whole = std::exchange(c_.plan().group, &fewer);
  const auto pass = few ? &Exchange::by_expert : &Exchange::by_rank;
  for (int64_t first = 0; first < bound_; first += each) {
    const int64_t count = std::clamp<int64_t>(call_.T - first, 0, each);
    c_.scope([&] {
      (this->*pass)({tokens.x.narrow(0, first, count), tokens.scales.narrow(0, first, count)},
                    routes.of_tokens(first, count), each, y.narrow(0, first, count));
    });
  }
  c_.plan().group = whole;
}

// The GEMMs gather some experts' rows where they have landed, and send the results home. A part has
// as many routes for each of its experts as the whole, so it takes the same key.
void Exchange::return_routes(Composer& c, const Received& received, const Landing& landing,
                             Range experts) const {
  if (experts.begin >= call_.E) return;
  // No weights were sent, and the experts use none when they scatter.
  const Value unused =
      in_window(window_.recv_topk_weights, DType::kFloat32, {received.rows, received.topk});
  const Value ids = c.scratch(DType::kInt32, {received.rows, received.topk});
  const Value addresses = landing.addresses(c, {.kind = Arrived::kReceived,
                                                .rows = received.rows,
                                                .round = received.got["recv_rows"],
                                                .slots = received.rows * received.topk,
                                                .ids = received.got["recv_topk_ids"],
                                                .copied_ids = ids,
                                                .experts = experts});
  experts_.run(c, "fused_experts", received.tokens(),
               {{"topk_ids", ids}, {"topk_weights", unused}, {kUnlisted, addresses}},
               {{"expected_routes", received.expected_routes}},
               landing.y({received.rows, call_.D}));
}

// A token goes to each of its ranks, and a row returns for each route. See send_rows.hip and
// return_routes.hip in op_kernel/layer.
void Exchange::by_route(const Tokens& tokens, const Routes& routes, int64_t bound,
                        const Value& y) const {
  const bool in_parts = call_.overlap && parts_pay(call_, c_.plan(), bound, tokens, routes.topk());
  const Received received =
      in_parts ? dispatch_routes(tokens, routes, bound) : dispatch(tokens, routes, bound, false);
  const Landing landing(call_, window_.route_landing(), bound, received.topk);
  const bool gathers = holds_worst(received.rows, received.topk);
  const Range early{0, in_parts ? early_experts(call_) : 0};
  const Range late{early.end, static_cast<int32_t>(call_.per_rank)};
  if (in_parts) {
    const auto send = [&](Composer& c, Range part, uint32_t steps) {
      send_rows(c, call_, tokens, routes.ids, received.got, part, steps);
    };
    send(c_, early, kAllSteps);
    // Ranks may differ in their scratch. One that needs rounds sends the same parts, but runs
    // nothing beside them.
    c_.repeat(1, [&](Composer& c) {
      c.beside([&] { send(c, late, kAnnounce | kTransfer); },
               [&] {
                 if (gathers) return_routes(c, received, landing, early);
               });
    });
    send(c_, late, kFinish);
  }
  if (gathers) {
    return_routes(c_, received, landing, late);
  } else if (call_.E > 0) {
    in_rounds(received, [&](Composer& c, const Batch& batch) {
      const int64_t capacity = batch.tokens.x.shape[1];
      const Value addresses = landing.addresses(
          c, {Arrived::kInRound, received.rows, batch.round, batch.slot_map, capacity});
      experts_.run(c, "fused_experts_by_expert", batch.tokens,
                   {{"count", batch.count}, {kUnlisted, addresses}},
                   {{"expected_rows", received.expected_routes}},
                   landing.y({1, capacity, call_.D}));
    });
  }
  landing.sum(c_, routes, !call_.invariant, y);
}

}  // namespace tilemoe::ops::moe_layer
