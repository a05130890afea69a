# What topk_route and fused_topk_experts share. An op that includes this has the router's inputs and
# attributes, its logits are [T, R], and it defines group_experts, small_groups and groups_by_two.
types:
  Logit: [float32, float16, bfloat16]
  Given: [int32, int64]
  Token: [int32, int64]

require:
  - {that: 1 <= R <= 8192, else: "there are {R} experts, outside 1 to 8192"}
  - {that: T <= 16777216, else: "there are {T} tokens, more than 16777216"}
  - {that: 1 <= topk <= 32, else: "topk is {topk}, outside 1 to 32"}
  - that: num_expert_group >= 1 and R % num_expert_group == 0
    else: num_expert_group is {num_expert_group}, which does not divide {R} experts
  - that: 1 <= topk_group <= num_expert_group
    else: topk_group is {topk_group}, outside 1 to num_expert_group = {num_expert_group}
  - that: topk <= topk_group * group_experts
    else: topk is {topk}, but a token has {topk_group * group_experts} experts to choose from
  - {that: 0 <= group_best <= 2, else: "group_best is {group_best}, outside 0 to 2"}
  - that: has(correction_bias) or not bias_on_logits
    else: bias_on_logits needs a correction_bias
  - that: not has(given_ids) or (group_best == 0 and num_expert_group == 1)
    else: given_ids leave nothing to choose, so there can be no groups
  - that: not (has(given_ids) and has(correction_bias))
    else: given_ids leave nothing to choose, so there can be no correction_bias
  - {that: has(given_ids) or not has(token_ids), else: token_ids need given_ids to look up}
  - that: not has(given_ids) or has(token_ids) or V == T
    else: given_ids has {V} rows, but there are {T} tokens and no token_ids
