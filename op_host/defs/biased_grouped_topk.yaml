op: biased_grouped_topk
summary: DeepSeek-V3's router, which ranks groups and experts by sigmoid plus a bias.
doc: >
  Experts form equal, consecutive groups. An expert's key is sigmoid(logit) + bias, and a group's is
  the sum of its two largest keys, or its only one. A weight is the sigmoid without the bias. The
  lower index wins a tie, a NaN key ranks last, and a NaN logit has weight 0.

types:
  Logit: [float32, float16, bfloat16]
  Bias: [float32, float16, bfloat16]

inputs:
  gating_output: {type: "Logit[T, E]", strided: rows, doc: The router's logits.}
  correction_bias: {type: "Bias[E]", doc: "In float32, or the dtype of the logits."}

attrs:
  topk: {type: int, doc: Experts for each token.}
  num_expert_group: {type: int, doc: The number of groups.}
  topk_group: {type: int, doc: Groups that a token may choose from.}
  renormalize: {type: bool, default: false, doc: Whether a token's weights are divided by their sum.}
  routed_scaling_factor: {type: float, default: 1.0, doc: "Multiplies the weights, last."}

require:
  - {that: 1 <= E <= 8192, else: "gating_output has {E} experts, outside 1 to 8192"}
  - {that: T <= 16777216, else: "gating_output has {T} tokens, more than 16777216"}
  - {that: topk <= E, else: "topk is {topk}, but gating_output has {E} experts"}
  - {that: 1 <= topk <= 32, else: "topk is {topk}, outside 1 to 32"}
  - that: num_expert_group >= 1 and E % num_expert_group == 0
    else: num_expert_group is {num_expert_group}, which does not divide {E} experts
  - that: 1 <= topk_group <= num_expert_group
    else: topk_group is {topk_group}, outside 1 to num_expert_group = {num_expert_group}
  - that: topk <= topk_group * S
    else: topk is {topk}, but {topk_group} groups of {S} hold {topk_group * S} experts
  - that: Bias == float32 or Bias == Logit
    else: correction_bias is {Bias}, but must be float32 or, like gating_output, {Logit}

let:
  S: E // num_expert_group
  small: num_expert_group <= 8 and S <= 32 and topk_group <= 4

outputs:
  topk_weights: {type: "float32[T, topk]", strided: rows, doc: The weights of the chosen experts.}
  topk_ids: {type: "int32[T, topk]", strided: rows, doc: "The chosen experts, best first."}

tiling_keys:
  140:
    name: small_fp32
    when: small and Logit == float32 and Bias == float32
    doc: Groups are scored side by side.
  141:
    name: small_fp16
    when: small and Logit == float16 and Bias == float32
    doc: Groups are scored side by side.
  142:
    name: small_bf16
    when: small and Logit == bfloat16 and Bias == float32
    doc: Groups are scored side by side.
  143:
    name: small_all_fp16
    when: small and Bias == float16
    doc: Groups are scored side by side.
  144:
    name: small_all_bf16
    when: small and Bias == bfloat16
    doc: Groups are scored side by side.
  150:
    name: any_fp32
    when: Logit == float32 and Bias == float32
    doc: Groups are scored in turn, and experts come in batches.
  151:
    name: any_fp16
    when: Logit == float16 and Bias == float32
    doc: Groups are scored in turn, and experts come in batches.
  152:
    name: any_bf16
    when: Logit == bfloat16 and Bias == float32
    doc: Groups are scored in turn, and experts come in batches.
  153:
    name: any_all_fp16
    when: Bias == float16
    doc: Groups are scored in turn, and experts come in batches.
  154:
    name: any_all_bf16
    when: Bias == bfloat16
    doc: Groups are scored in turn, and experts come in batches.

gradient:
  constant: [correction_bias]
  backward:
    - op: topk_route_backward
      with: {logits: gating_output, scoring_func: "'sigmoid'"}
      gives: {grad_logits: grad_gating_output}
