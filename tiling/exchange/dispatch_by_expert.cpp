// dispatch, and then convert_dispatch_output. Each phase has a workspace of its own, so whatever
// passes from one step to a later one lies in the window or in an output.
#include "tiling/exchange/dispatch_by_expert.h"

#include "tiling/exchange/dispatch.h"
#include "tiling/exchange/halves.h"
#include "tiling/exchange/internode/frames.h"

namespace tilemoe::ops::dispatch_by_expert {
namespace {

// Until the conversion, `count` holds each expert's routes, whether or not they fit.
Outputs dispatch_by_rank(const Call& call, Composer& c, bool one_node) {
  const Plan& plan = c.plan();
  NamedValues tensors{{"x", c.argument(kX)},
                      {"topk_ids", c.argument(kTopkIds)},
                      {"topk_weights", c.argument(kTopkWeights)},
                      {"scales", c.argument(kScales)},
                      {"layer_id", c.argument(kLayerId)},
                      {"recv_topk_weights", c.argument(kRecvTopkWeights)},
                      {"recv_rows", c.argument(kRecvRows)},
                      {"recv_tokens_per_expert", c.argument(kCount)},
                      {"token_slots_out", c.argument(kTokenSlots)},
                      {"rank_counts_out", c.argument(kRankCounts)},
                      {"dispatch_id_out", c.argument(kDispatchId)}};
  if (one_node) {
    const WindowLayout window = WindowLayout::of(*plan.group);
    tensors.insert(
        tensors.end(),
        {{"recv_x", Composer::in_window(window.recv_x, call.Row, {call.N, call.H})},
         {"recv_topk_ids", Composer::in_window(window.recv_topk_ids, call.Id, {call.N, call.K})},
         {"recv_src", Composer::in_window(window.recv_src, DType::kInt32, {call.N})},
         {"recv_scales", call.has_scales
                             ? Composer::in_window(window.recv_scales, call.Scale, {call.N, call.S})
                             : Value{}}});
  }
  return call_as(Collective::kDispatchByExpert, c, "dispatch", tensors,
                 {{"num_experts", call.num_experts},
                  {"blocks", exchange_blocks(*plan.group, call.blocks)},
                  {"phase", call.phase},
                  {"token_bound", call.token_bound}},
                 plan.key() == kAllLayOut ? dispatch::kAllLayOut : dispatch::kOneLaysOut);
}

void report_overflow(const Call& call, Plan& plan) {
  plan.make_tiling<Tiling>() = {
      .link = link_of(internode::node_of(*plan.group), Collective::kDispatchByExpert, 0),
      .local_experts = static_cast<int32_t>(call.L),
      .capacity = static_cast<int32_t>(call.C),
      .padded = call.layout == Layout::kPadded,
  };
  plan.launches.push_back({0, 1, plan.platform.wave});
}

}  // namespace

void tile(const Call& call, Plan& plan) {
  if (dispatch::prefers_all_lay_out(call.T)) plan.prefer(kAllLayOut);
  Composer c(plan);
  const bool one_node = !internode::spans_nodes(*plan.group);
  const Outputs got = dispatch_by_rank(call, c, one_node);
  // Between nodes the rows arrive in the transfer step, and in the workspace.
  if ((plan.steps & (one_node ? kFinish : kTransfer)) == 0) return;

  if (call.C < call.N * call.K) report_overflow(call, plan);
  c.call("convert_dispatch_output",
         {{"x", got["recv_x"]},
          {"scales", got["recv_scales"]},
          {"topk_ids", got["recv_topk_ids"]},
          {"src_pos", got["recv_src"]},
          {"total", got["recv_rows"]},
          {"packed_x", c.argument(kPackedX)},
          {"packed_scales", c.argument(kPackedScales)},
          {"count", c.argument(kCount)},
          {"src_info", c.argument(kSrcInfo)},
          {"layout_range", c.argument(kLayoutRange)},
          {"slot_map", c.argument(kSlotMap)},
          {"dropped", c.argument(kDropped)}},
         {{"experts_per_rank", call.L},
          {"rank_size", call.rank_size},
          {"max_tokens", call.max_tokens},
          {"layout", call.layout},
          {"capacity", call.C},
          {"transpose_scales", call.transpose_scales}});
}

}  // namespace tilemoe::ops::dispatch_by_expert
