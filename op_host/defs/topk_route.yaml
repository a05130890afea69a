op: topk_route
summary: Chooses each token's experts and weighs them, as any model's router does.
doc: >
  Logits are capped and become scores. An expert's key is its score, plus any bias. Experts form
  equal, consecutive groups; the best groups are kept, and of those the best experts. A weight is the
  score without the bias, perhaps renormalised, and then scaled. The lower index wins a tie, and a NaN
  logit ranks last and has weight 0. A route that has no expert has id -1 and weight 0. For what
  topk_softmax, grouped_topk and biased_grouped_topk can do, it gives their bits.

include: [common/router.yaml]

types:
  Bias: [float32, float16, bfloat16]
  Scale: [float32, float16, bfloat16]

inputs:
  logits: {type: "Logit[T, R]", strided: rows, doc: The router's logits.}
  correction_bias: {type: "Bias[R]", optional: true, doc: "Added to the scores, for the choice alone."}
  expert_scale: {type: "Scale[R]", optional: true, doc: "Multiplies each expert's weights, last."}
  given_ids:
    type: Given[V, topk]
    strided: any
    optional: true
    doc: Each token's experts, in place of a choice. An id out of range is no expert.
  token_ids: {type: "Token[T]", optional: true, doc: Each token's row of given_ids. One out of range gets no experts.}
  padding: {type: "bool[T]", optional: true, doc: True for the rows that get no experts.}
  num_tokens: {type: "int32[1]", optional: true, doc: Rows from this one on get no experts.}

attrs:
  topk: {type: int, doc: Experts for each token.}
  renormalize: {type: bool, default: false, doc: Whether a token's weights are divided by their sum.}
  scoring_func: {choices: [softmax, sigmoid, sqrt_softplus], default: softmax, doc: How logits become scores.}
  num_expert_group: {type: int, default: 1, doc: The number of groups.}
  topk_group: {type: int, default: 1, doc: Groups that a token may choose from.}
  routed_scaling_factor: {type: float, default: 1.0, doc: Multiplies the weights.}
  group_best: {type: int, default: 0, doc: "A group ranks by the sum of its best 1 or 2 keys. 0 is 2 with a bias, and otherwise 1."}
  bias_on_logits: {type: bool, default: false, doc: "Whether a key is the logit plus the bias, not the score plus the bias."}
  logit_cap: {type: float, default: 0.0, doc: "A logit z becomes logit_cap × tanh(z / logit_cap). 0 is no cap."}
  id_dtype: {choices: [int32, int64], default: int32, doc: That of topk_ids.}

let:
  group_experts: R // num_expert_group
  small_groups: 1 < num_expert_group <= 8 and group_experts <= 32 and topk_group <= 4
  groups_by_two: group_best == 2 or (group_best == 0 and has(correction_bias))
  Id: int64 if id_dtype == 'int64' else int32

outputs:
  topk_weights: {type: "float32[T, topk]", strided: rows, doc: The weights of the experts.}
  topk_ids: {type: "Id[T, topk]", strided: rows, doc: "The experts: best first, or as given."}

tiling_keys:
  160: {name: int32, when: Id == int32}
  161: {name: int64, when: Id == int64}

gradient:
  constant: [correction_bias]
  backward: [{op: topk_route_backward}]
