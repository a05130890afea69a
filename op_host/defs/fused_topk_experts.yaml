op: fused_topk_experts
summary: Chooses each token's experts from the router's logits, and sums their weighted results.
doc: >
  It gives the bits of grouped_topk, or with a correction_bias of biased_grouped_topk, followed by
  fused_experts. For a few tokens, one launch both chooses the routes and sorts them. y may be x.

include: [common/experts.yaml]

inputs:
  x: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  w1: {type: "Weight[E, N, D]", doc: "Each expert's gate rows, then its up rows; or N = I, for no gate."}
  w2: {type: "Weight[E, D, I]", doc: The down projections.}
  logits: {type: "float32[T, E]", strided: rows, doc: The router's logits.}
  w1_scale:
    type: float32[E, N1, D1]
    optional: true
    doc: "For 8-bit weights: one an expert, one a row, or one for each block of 128 × 128."
  w2_scale: {type: "float32[E, D2, I2]", optional: true, doc: Likewise.}
  x_scale: {type: "float32[T, S]", strided: any, optional: true, doc: "For an 8-bit x: one a row, or one for each 128 columns."}
  w1_bias: {type: "Bias[E, N]", optional: true, doc: Added before the activation.}
  w2_bias: {type: "Bias[E, D]", optional: true, doc: Added before the route's weight.}
  correction_bias: {type: "float32[E]", optional: true, doc: "Added to the sigmoids, for the choice alone."}

attrs:
  topk: {type: int, doc: Experts for each token.}
  renormalize: {type: bool, default: false, doc: Whether a token's weights are divided by their sum.}
  scoring_func: {choices: [softmax, sigmoid], default: softmax, doc: How logits become weights.}
  num_expert_group: {type: int, default: 1, doc: The number of groups.}
  topk_group: {type: int, default: 1, doc: Groups that a token may choose from.}
  routed_scaling_factor: {type: float, default: 1.0, doc: "Multiplies the weights, last."}
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu]
    default: silu
    doc: "clamped_swiglu is g × sigmoid(alpha × g) × (u + 1), with g ≤ limit and −limit ≤ u ≤ limit."
  interleaved: {type: bool, default: false, doc: Whether gate and up rows alternate.}
  alpha: {type: float, default: 1.702, doc: For clamped_swiglu.}
  limit: {type: float, default: 7.0, doc: For clamped_swiglu.}
  out_dtype:
    choices: [auto, bfloat16, float16]
    default: auto
    doc: "auto is x's dtype, or bfloat16 if that has 8 bits."
  invariant: {type: bool, default: false, doc: "Allows only keys under which a row's bits do not depend on the batch."}

require:
  - {that: 1 <= E <= 8192, else: "there are {E} experts, outside 1 to 8192"}
  - {that: T <= 16777216, else: "x has {T} tokens, more than 16777216"}
  - {that: 1 <= topk <= 32, else: "topk is {topk}, outside 1 to 32"}
  - that: num_expert_group >= 1 and E % num_expert_group == 0
    else: num_expert_group is {num_expert_group}, which does not divide {E} experts
  - that: 1 <= topk_group <= num_expert_group
    else: topk_group is {topk_group}, outside 1 to num_expert_group = {num_expert_group}
  - that: topk <= topk_group * group_size
    else: topk is {topk}, but a token has {topk_group * group_size} experts to choose from
  - that: not has(correction_bias) or scoring_func == 'sigmoid'
    else: correction_bias needs scoring_func sigmoid

let:
  group_size: E // num_expert_group
  small_groups: 1 < num_expert_group <= 8 and group_size <= 32 and topk_group <= 4
  fits_hopper: hopper_takes_weights

outputs:
  y: {type: "Out[T, D]", strided: rows, in_place: x, doc: The sums.}
