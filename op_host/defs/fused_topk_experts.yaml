op: fused_topk_experts
summary: Chooses each token's experts from the router's logits, and sums their weighted results.
doc: >
  It gives the bits of grouped_topk, or with a correction_bias of biased_grouped_topk, followed by
  fused_experts. For a few tokens, one launch both chooses the routes and sorts them. y may be x.

types:
  Row: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]
  Weight: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]
  Bias: [bfloat16, float16, float32]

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
  - {that: 1 <= D <= 1048576, else: "the hidden size is {D}, outside 1 to 1048576"}
  - {that: 1 <= I <= 1048576, else: "the intermediate size is {I}, outside 1 to 1048576"}
  - that: N == I or N == 2 * I
    else: "w1 has {N} rows an expert, but w2 has {I} columns, so it needs {2 * I}, or {I} with no gate"
  - that: N > I or not (interleaved or activation == 'clamped_swiglu')
    else: "interleaved and clamped_swiglu need a gate, but w1 has only {N} rows an expert"
  - that: Row == Weight or itemsize(Row) > itemsize(Weight)
    else: "x is {Row}, but the weights are {Weight}"
  - that: has(w1_scale) == has(w2_scale) == (itemsize(Weight) == 1)
    else: "the weights are {Weight}, and w1_scale and w2_scale go with 8-bit weights: both, or else neither"
  - that: has(x_scale) == (itemsize(Row) == 1)
    else: "x is {Row}, and x_scale goes with an 8-bit x and no other"
  - that: not has(x_scale) or S == 1 or S == ceil_div(D, 128)
    else: "x_scale has {S} columns, but must have 1 or {ceil_div(D, 128)}"
  - that: not has(w1_scale) or w1_blocks or (D1 == 1 and (N1 == 1 or N1 == N))
    else: "w1_scale is [{E}, {N1}, {D1}], but must end in [1, 1], [{N}, 1] or [{ceil_div(N, 128)}, {ceil_div(D, 128)}]"
  - that: not has(w2_scale) or w2_blocks or (I2 == 1 and (D2 == 1 or D2 == D))
    else: "w2_scale is [{E}, {D2}, {I2}], but must end in [1, 1], [{D}, 1] or [{ceil_div(D, 128)}, {ceil_div(I, 128)}]"
  - that: not w1_blocks or N == I or interleaved or I % 128 == 0
    else: "with block scales, w1's up rows must start a block of 128, but they start at {I}"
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
  Out: float16 if out_dtype == 'float16' or (out_dtype == 'auto' and Row == float16) else bfloat16
  w1_blocks: N1 == ceil_div(N, 128) and D1 == ceil_div(D, 128) and N1 * D1 > 1
  w2_blocks: D2 == ceil_div(D, 128) and I2 == ceil_div(I, 128) and D2 * I2 > 1
  group_size: E // num_expert_group
  small_groups: 1 < num_expert_group <= 8 and group_size <= 32 and topk_group <= 4
  fits_hopper: >-
    N > I and D * itemsize(Weight) % 16 == 0 and
    I * itemsize(Weight) % 16 == 0 and E * max(N, D) < 2147483648 and Weight != int8 and Weight != float8_e4m3fnuz

outputs:
  y: {type: "Out[T, D]", strided: rows, in_place: x, doc: The sums.}

tiling_keys:
  500: {name: narrow, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, doc: Tiles of 64 rows.}
  502: {name: wide, when: itemsize(Weight) == 2, doc: Tiles of 128 rows.}
  503: {name: hopper_narrow, when: fits_hopper, doc: "Tiles of 16 rows on wgmma, which stream the weights."}
  504: {name: hopper_wide, when: fits_hopper, doc: Tiles of 128 rows on wgmma.}
