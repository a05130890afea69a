#include "tiling/exchange/internode/collectives.h"

#include <algorithm>
#include <numeric>

#include "tiling/exchange/dispatch.h"
#include "tiling/exchange/internode/crossing.h"

namespace tilemoe::internode {
namespace {

// One of Tensors, and the op's tensor that plays its role.
template <class Own>
struct Role {
  template <class To, class From>
  Role(To Tensors::* role, From Own::* tensor)
      : to(word_of(role)),
        from(word_of(tensor)),
        words(std::min(sizeof(To), sizeof(From)) / sizeof(int64_t)) {}

  template <class Struct, class Field>
  static int16_t word_of(Field Struct::* field) {
    static constexpr Struct kSpecimen{};
    const auto address = [](const auto& object) { return reinterpret_cast<intptr_t>(&object); };
    return static_cast<int16_t>((address(kSpecimen.*field) - address(kSpecimen)) / sizeof(int64_t));
  }

  int16_t to;
  int16_t from;
  size_t words;
};

template <class Own>
Crossing cast(std::initializer_list<Role<Own>> roles) {
  Crossing crossing{};
  crossing.words.fill(Crossing::kAbsent);
  for (const Role<Own>& role : roles)
    std::iota(&crossing.words[role.to], &crossing.words[role.to] + role.words, role.from);
  return crossing;
}

template <class Call>
Tiling& start_with_tokens(const Call& call, Plan& plan, Collective op, Form form) {
  Tiling& tiling = start_tiling(plan, op, steps_of(call.phase, kAnnounce | kTransfer), call.blocks);
  tiling.form = form;
  tiling.max_tokens = form == Form::kRows ? plan.group->max_tokens : plan.group->ll_max_tokens;
  tiling.frame_tokens = call.token_bound == 0
                            ? tiling.max_tokens
                            : std::min(tiling.max_tokens, static_cast<int32_t>(call.token_bound));
  tiling.tokens = static_cast<int32_t>(call.T);
  tiling.topk = static_cast<int32_t>(call.K);
  tiling.link.signature[kFieldTopK] = tiling.topk;
  return tiling;
}

int64_t counts_bytes(int64_t counts) { return round_up(counts * int64_t{sizeof(int32_t)}, 16); }

// What the three dispatches share. The encoding must be set.
template <class Call>
void describe_dispatch(const Call& call, Tiling& tiling) {
  identify(call, tiling.link);
  tiling.experts = static_cast<int32_t>(call.num_experts);
  tiling.local_experts = ceil_div(tiling.experts, tiling.rank_size);
  tiling.wide_ids = call.Id == DType::kInt64;
  tiling.entry = Entry::of(tiling.encoding.row_bytes, tiling.encoding.scales, call.K);
  tiling.table_bytes =
      counts_bytes(tiling.form == Form::kByExpert ? tiling.link.rank_size * tiling.local_experts
                                                  : tiling.rank_size);
}

template <class Call>
void describe_combine(const Call& call, const Platform& platform, Tiling& tiling) {
  tiling.link.signature[kFieldDType] = static_cast<int32_t>(call.Row);
  tiling.link.signature[kFieldWidth] = static_cast<int32_t>(call.H);
  tiling.combines = true;
  tiling.has_weights = call.has_topk_weights;
  tiling.dtype = call.Row;
  tiling.sum_pieces = Pieces::cut(call.H * itemsize(call.Row), platform, kSumDepth);
  tiling.entry = Entry::of(0, 0, call.K);
  tiling.depth =
      tiling.form == Form::kByExpert ? tiling.topk : std::min(tiling.topk, tiling.link.rank_size);
}

}  // namespace

void tile(const ops::notify_dispatch::Call& call, Plan& plan) {
  namespace op = ops::notify_dispatch;
  Tiling& tiling = start_tiling(plan, Collective::kNotifyDispatch,
                                steps_of(call.phase, kAnnounce | kTransfer), 0);
  tiling.exact_range = op::describe(call, *plan.group, tiling.link.signature);
  tiling.form = Form::kNoRows;
  tiling.frame_tokens = 1;
  tiling.dtype = call.Count;
  tiling.tokens = static_cast<int32_t>(call.num_tokens);
  tiling.experts = static_cast<int32_t>(call.E);
  tiling.slice = static_cast<int32_t>(call.send_count / call.rank_size);
  tiling.table_bytes = counts_bytes(call.rank_size) +
                       int64_t{tiling.link.rank_size} * tiling.slice * itemsize(call.Count);

  using Own = op::Tensors;
  finish_plan(plan, tiling,
              cast<Own>({{&Tensors::send_data, &Own::send_data},
                         {&Tensors::token_per_expert, &Own::token_per_expert},
                         {&Tensors::tokens_per_rank, &Own::tokens_per_rank},
                         {&Tensors::send_data_offset, &Own::send_data_offset},
                         {&Tensors::recv_x, &Own::recv_data},
                         {&Tensors::rank_counts, &Own::rank_counts}}));
}

void tile(const ops::dispatch::Call& call, Plan& plan) {
  Tiling& tiling = start_with_tokens(call, plan, Collective::kDispatch, Form::kRows);
  ops::dispatch::fill_signature(call, tiling.link.signature);
  const auto row_bytes = static_cast<int32_t>(call.H * itemsize(call.Row));
  tiling.encoding = {.scheme = Scheme::kNone,
                     .from = call.Row,
                     .to = call.Row,
                     .itemsize = itemsize(call.Row),
                     .row_bytes = row_bytes,
                     .scales = static_cast<int32_t>(call.S),
                     .pieces = Pieces::cut(row_bytes, plan.platform, kSendDepth)};
  describe_dispatch(call, tiling);
  tiling.exact = call.exact;
  tiling.lays_out = !call.has_token_slots;
  tiling.rows = static_cast<int32_t>(call.C);
  tiling.has_ids = call.has_topk_ids;
  tiling.has_weights = call.has_topk_weights;

  using Own = ops::dispatch::Tensors;
  using Part = Role<Own>;
  finish_plan(plan, tiling,
              cast<Own>({{&Tensors::x, &Own::x},
                         {&Tensors::topk_ids, &Own::topk_ids},
                         {&Tensors::topk_weights, &Own::topk_weights},
                         {&Tensors::scales, &Own::scales},
                         {&Tensors::layer_id, &Own::layer_id},
                         {&Tensors::dispatch_id, &Own::dispatch_id},
                         {&Tensors::dispatch_id_out, &Own::dispatch_id_out},
                         tiling.lays_out ? Part{&Tensors::token_slots, &Own::token_slots_out}
                                         : Part{&Tensors::token_slots, &Own::token_slots},
                         tiling.lays_out ? Part{&Tensors::rank_counts, &Own::rank_counts_out}
                                         : Part{&Tensors::rank_counts, &Own::rank_counts},
                         {&Tensors::recv_x, &Own::recv_x},
                         {&Tensors::recv_topk_ids, &Own::recv_topk_ids},
                         {&Tensors::recv_topk_weights, &Own::recv_topk_weights},
                         {&Tensors::recv_scales, &Own::recv_scales},
                         {&Tensors::recv_src, &Own::recv_src},
                         {&Tensors::recv_rows, &Own::recv_rows},
                         {&Tensors::expert_counts, &Own::recv_tokens_per_expert}}));
}

void tile(const ops::ll_dispatch::Call& call, Plan& plan) {
  Tiling& tiling = start_with_tokens(call, plan, Collective::kLlDispatch, Form::kSlots);
  CallSignature& signature = tiling.link.signature;
  tiling.encoding = Encoding::of(call, plan.platform, signature);
  signature[kFieldIdType] = static_cast<int32_t>(call.Id);
  signature[kFieldWeights] = call.has_topk_weights ? 1 : 0;
  describe_dispatch(call, tiling);
  tiling.lays_out = tiling.has_ids = true;
  tiling.rows = tiling.rank_size * tiling.max_tokens;
  tiling.has_weights = call.has_topk_weights;

  using Own = ops::ll_dispatch::Tensors;
  finish_plan(plan, tiling,
              cast<Own>({{&Tensors::x, &Own::x},
                         {&Tensors::topk_ids, &Own::topk_ids},
                         {&Tensors::topk_weights, &Own::topk_weights},
                         {&Tensors::scales, &Own::scales},
                         {&Tensors::layer_id, &Own::layer_id},
                         {&Tensors::dispatch_id_out, &Own::dispatch_id},
                         {&Tensors::token_slots, &Own::token_slots},
                         {&Tensors::recv_x, &Own::recv_x},
                         {&Tensors::recv_topk_ids, &Own::recv_topk_ids},
                         {&Tensors::recv_topk_weights, &Own::recv_topk_weights},
                         {&Tensors::recv_scales, &Own::recv_scales},
                         {&Tensors::recv_src, &Own::recv_src},
                         {&Tensors::recv_rows, &Own::recv_rows}}));
}

void tile(const ops::ll_dispatch_by_expert::Call& call, Plan& plan) {
  namespace op = ops::ll_dispatch_by_expert;
  Tiling& tiling = start_with_tokens(call, plan, Collective::kLlDispatchByExpert, Form::kByExpert);
  tiling.encoding = Encoding::of(call, plan.platform, tiling.link.signature);
  describe_dispatch(call, tiling);
  tiling.lays_out = tiling.has_ids = true;
  tiling.rows = static_cast<int32_t>(call.C);
  tiling.padded = call.layout == op::Layout::kPadded;
  tiling.transpose_scales = call.transpose_scales;

  using Own = op::Tensors;
  finish_plan(plan, tiling,
              cast<Own>({{&Tensors::x, &Own::x},
                         {&Tensors::topk_ids, &Own::topk_ids},
                         {&Tensors::scales, &Own::scales},
                         {&Tensors::layer_id, &Own::layer_id},
                         {&Tensors::dispatch_id_out, &Own::dispatch_id},
                         {&Tensors::token_slots, &Own::token_slots},
                         {&Tensors::recv_x, &Own::recv_x},
                         {&Tensors::recv_scales, &Own::recv_scales},
                         {&Tensors::recv_src, &Own::src_info},
                         {&Tensors::recv_rows, &Own::recv_tokens},
                         {&Tensors::expert_counts, &Own::count},
                         {&Tensors::slot_map, &Own::slot_map},
                         {&Tensors::layout_range, &Own::layout_range}}));
}

void tile(const ops::combine::Call& call, Plan& plan) {
  Tiling& tiling = start_with_tokens(call, plan, Collective::kCombine, Form::kRows);
  tiling.link.signature[kFieldVariant] = plan.key() >= ops::combine::kPushFloat16 ? 1 : 0;
  describe_combine(call, plan.platform, tiling);
  tiling.exact = call.exact;
  tiling.rows = static_cast<int32_t>(std::min(call.N, plan.group->max_rows()));
  tiling.table_bytes = counts_bytes(call.rank_size);

  using Own = ops::combine::Tensors;
  finish_plan(plan, tiling,
              cast<Own>({{&Tensors::x, &Own::x},
                         {&Tensors::topk_weights, &Own::topk_weights},
                         {&Tensors::y, &Own::y},
                         {&Tensors::dispatch_id, &Own::dispatch_id},
                         {&Tensors::token_slots, &Own::token_slots},
                         {&Tensors::rank_counts, &Own::rank_counts}}));
}

void tile(const ops::ll_combine::Call& call, Plan& plan) {
  const bool by_expert = call.has_layout_range;
  const Form form = by_expert           ? Form::kByExpert
                    : call.has_slot_map ? Form::kConverted
                                        : Form::kSlots;
  Tiling& tiling = start_with_tokens(call, plan, Collective::kLlCombine, form);
  describe_combine(call, plan.platform, tiling);
  tiling.local_experts = by_expert ? static_cast<int32_t>(call.L) : 1;
  tiling.link.signature[kFieldExperts] = tiling.local_experts;
  tiling.link.signature[kFieldVariant] =
      (plan.key() < ops::ll_combine::kPullFloat16 ? 1 : 0) + (by_expert ? 2 : 0);
  tiling.rows = static_cast<int32_t>(call.G * call.C);
  tiling.dense_x = true;
  tiling.invariant = by_expert && call.invariant;

  using Own = ops::ll_combine::Tensors;
  finish_plan(plan, tiling,
              cast<Own>({{&Tensors::x, &Own::x},
                         {&Tensors::topk_weights, &Own::topk_weights},
                         {&Tensors::y, &Own::y},
                         {&Tensors::dispatch_id, &Own::dispatch_id},
                         {&Tensors::token_slots, &Own::token_slots},
                         {&Tensors::recv_topk_weights, &Own::recv_topk_weights},
                         {&Tensors::recv_rows, &Own::recv_counts},
                         {&Tensors::slot_map, &Own::slot_map}}));
}

}  // namespace tilemoe::internode
