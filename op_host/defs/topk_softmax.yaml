op: topk_softmax
summary: Chooses each token's most probable experts under a softmax over all of them.
doc: >
  Experts are ranked by their logits. The lower expert wins a tie, and a NaN logit ranks last and has
  weight 0.

types:
  Logit: [float32, float16, bfloat16]

inputs:
  gating_output: {type: "Logit[T, E]", strided: rows, doc: The router's logits.}

attrs:
  topk: {type: int, doc: Experts for each token.}
  need_renorm: {type: bool, default: false, doc: Whether a token's weights are divided by their sum.}

require:
  - {that: 1 <= E <= 8192, else: "gating_output has {E} experts, outside 1 to 8192"}
  - {that: T <= 16777216, else: "gating_output has {T} tokens, more than 16777216"}
  - {that: topk <= E, else: "topk is {topk}, but gating_output has {E} experts"}
  - {that: 1 <= topk <= 32, else: "topk is {topk}, outside 1 to 32"}

outputs:
  topk_weights: {type: "float32[T, topk]", strided: rows, doc: The weights of the chosen experts.}
  topk_indices: {type: "int32[T, topk]", strided: rows, doc: "The chosen experts, best first."}
  token_expert_indices: {type: "int32[T, topk]", strided: rows, doc: "j × T + t at [t, j]."}

tiling_keys:
  100:
    name: few_fp32
    when: E <= 128 and Logit == float32
    doc: All of a token's experts are in registers at once.
  101:
    name: few_fp16
    when: E <= 128 and Logit == float16
    doc: All of a token's experts are in registers at once.
  102:
    name: few_bf16
    when: E <= 128 and Logit == bfloat16
    doc: All of a token's experts are in registers at once.
  110:
    name: many_fp32
    when: Logit == float32
    doc: Experts come in batches.
  111:
    name: many_fp16
    when: Logit == float16
    doc: Experts come in batches.
  112:
    name: many_bf16
    when: Logit == bfloat16
    doc: Experts come in batches.

gradient:
  backward:
    - op: topk_route_backward
      with: {logits: gating_output, topk_ids: topk_indices, renormalize: need_renorm}
      gives: {grad_logits: grad_gating_output}
