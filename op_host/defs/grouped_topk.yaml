op: grouped_topk
summary: Chooses each token's best experts from within its best groups of experts.
doc: >
  Experts form equal, consecutive groups, and a group is as good as its best expert. Both are ranked
  by logit. The lower index wins a tie, and a NaN logit ranks last and has weight 0.

types:
  Logit: [float32, float16, bfloat16]

inputs:
  gating_output: {type: "Logit[T, E]", strided: rows, doc: The router's logits.}

attrs:
  topk: {type: int, doc: Experts for each token.}
  num_expert_group: {type: int, doc: The number of groups.}
  topk_grp: {type: int, doc: Groups that a token may choose from.}
  need_renorm: {type: bool, default: false, doc: Whether a token's weights are divided by their sum.}
  scoring_func:
    choices: [softmax, sigmoid]
    default: softmax
    doc: How logits become weights. The softmax is over all experts.
  routed_scaling_factor: {type: float, default: 1.0, doc: "Multiplies the weights, last."}

require:
  - {that: 1 <= E <= 8192, else: "gating_output has {E} experts, outside 1 to 8192"}
  - {that: T <= 16777216, else: "gating_output has {T} tokens, more than 16777216"}
  - {that: topk <= E, else: "topk is {topk}, but gating_output has {E} experts"}
  - {that: 1 <= topk <= 32, else: "topk is {topk}, outside 1 to 32"}
  - that: num_expert_group >= 1 and E % num_expert_group == 0
    else: num_expert_group is {num_expert_group}, which does not divide {E} experts
  - that: 1 <= topk_grp <= num_expert_group
    else: topk_grp is {topk_grp}, outside 1 to num_expert_group = {num_expert_group}
  - that: topk <= topk_grp * S
    else: topk is {topk}, but {topk_grp} groups of {S} hold {topk_grp * S} experts

let:
  S: E // num_expert_group
  small: num_expert_group <= 8 and S <= 32 and topk_grp <= 4

outputs:
  topk_weights: {type: "float32[T, topk]", strided: rows, doc: The weights of the chosen experts.}
  topk_ids: {type: "int32[T, topk]", strided: rows, doc: "The chosen experts, best first."}

tiling_keys:
  120:
    name: small_fp32
    when: small and Logit == float32
    doc: Groups are scored side by side.
  121:
    name: small_fp16
    when: small and Logit == float16
    doc: Groups are scored side by side.
  122:
    name: small_bf16
    when: small and Logit == bfloat16
    doc: Groups are scored side by side.
  130:
    name: any_fp32
    when: Logit == float32
    doc: Groups are scored in turn, and experts come in batches.
  131:
    name: any_fp16
    when: Logit == float16
    doc: Groups are scored in turn, and experts come in batches.
  132:
    name: any_bf16
    when: Logit == bfloat16
    doc: Groups are scored in turn, and experts come in batches.

gradient:
  backward:
    - op: topk_route_backward
      with: {logits: gating_output, renormalize: need_renorm}
      gives: {grad_logits: grad_gating_output}
