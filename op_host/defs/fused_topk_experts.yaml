op: fused_topk_experts
summary: Chooses each token's experts from the router's logits, and sums their weighted results.
doc: >
  It gives the bits of topk_route followed by fused_experts. For a few tokens, one launch both
  chooses the routes and sorts them. A row that gets no experts is zero in y. y may be x.

include: [common/packed.yaml, common/expert_weights.yaml, common/experts.yaml, common/router.yaml]

inputs:
  x: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  w1: {type: "Weight[E, N, Dw]", transposable: true, doc: "Each expert's gate rows, then its up rows; or N = I, for no gate. Unless packed, Dw = D."}
  w2: {type: "Weight[E, D, Iw]", transposable: true, doc: "The down projections. Unless packed, Iw = I."}
  logits: {type: "Logit[T, R]", strided: rows, doc: The router's logits.}
  w1_scale:
    type: float32[E, N1, D1]
    optional: true
    doc: "For 8-bit weights: one an expert, one a row, or one for each block. A block's sides are 128, or in fp8 also 64 or 32. Gate rows and up rows each start a block, unless interleaved."
  w2_scale: {type: "float32[E, D2, I2]", optional: true, doc: Likewise.}
  x_scale: {type: "float32[T, S]", strided: any, optional: true, doc: "For an 8-bit x: one a row, or one for each 128 columns."}
  w1_bias: {type: "Bias[E, N]", optional: true, doc: Added before the activation.}
  w2_bias: {type: "Bias[E, D]", optional: true, doc: Added before the route's weight.}
  correction_bias: {type: "float32[R]", optional: true, doc: "Added to the scores, for the choice alone."}
  expert_map: {type: "int32[G]", optional: true, since: 2, doc: "The expert here for each id, or -1."}
  expert_scale: {type: "float32[R]", optional: true, since: 2, doc: "As in topk_route, as are the next four."}
  given_ids: {type: "Given[V, topk]", strided: any, optional: true, since: 2}
  token_ids: {type: "Token[T]", optional: true, since: 2}
  padding: {type: "bool[T]", optional: true, since: 2}
  num_tokens: {type: "int32[1]", optional: true, since: 2}

attrs:
  topk: {type: int, doc: Experts for each token.}
  renormalize: {type: bool, default: false, doc: Whether a token's weights are divided by their sum.}
  scoring_func: {choices: [softmax, sigmoid, sqrt_softplus], default: softmax, doc: How logits become weights.}
  num_expert_group: {type: int, default: 1, doc: The number of groups.}
  topk_group: {type: int, default: 1, doc: Groups that a token may choose from.}
  routed_scaling_factor: {type: float, default: 1.0, doc: "Multiplies the weights, last."}
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
    doc: As in fused_experts.
  interleaved: {type: bool, default: false, doc: Whether gate and up rows alternate.}
  alpha: {type: float, default: 1.702, doc: For clamped_swiglu.}
  limit: {type: float, default: 7.0, doc: "For clamped_swiglu, swiglu_limit and swiglu_limit_after."}
  out_dtype:
    choices: [auto, bfloat16, float16]
    default: auto
    doc: "auto is x's dtype, or bfloat16 if that has 8 bits."
  invariant: {type: bool, default: false, doc: "Allows only keys under which a row's bits do not depend on the batch."}
  gate_cap: {type: float, default: 0.0, since: 2, doc: "For swiglu_softcap. 0 is no cap."}
  up_cap: {type: float, default: 0.0, since: 2, doc: Likewise.}
  identity_experts: {type: int, default: 0, since: 2, doc: "This many ids after the experts' own, or after expert_map's, add weight × x."}
  weight_first: {type: bool, default: false, since: 2, doc: As in fused_experts.}
  group_best: {type: int, default: 0, since: 2, doc: "As in topk_route, as are the next two."}
  bias_on_logits: {type: bool, default: false, since: 2}
  logit_cap: {type: float, default: 0.0, since: 2}
  max_cores: {type: int, default: 0, since: 2, doc: As in fused_experts.}
  weight_format:
    choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]
    default: plain
    since: 2
    doc: As in fused_experts.
  group_size: {type: int, default: 0, since: 2, doc: Likewise.}

require:
  - {that: E >= 1, else: w1 has no experts}
  - {that: not has(expert_map) or E <= G, else: "expert_map has {G} entries, fewer than the {E} experts"}
  - {that: 0 <= identity_experts <= 65536, else: "identity_experts is {identity_experts}, outside 0 to 65536"}
  - that: identity_experts == 0 or Row == Out
    else: "identity experts add x as it is, but x is {Row} and the result is {Out}"

let:
  R: max(E, G) + identity_experts
  group_experts: R // num_expert_group
  small_groups: 1 < num_expert_group <= 8 and group_experts <= 32 and topk_group <= 4
  groups_by_two: group_best == 2 or (group_best == 0 and has(correction_bias))
  general_router: >-
    Logit != float32 or scoring_func == 'sqrt_softplus' or bias_on_logits or
    (has(correction_bias) and scoring_func != 'sigmoid') or groups_by_two != has(correction_bias) or
    has(expert_scale) or has(given_ids) or has(padding) or has(num_tokens)
  fits_hopper: hopper_takes_weights

outputs:
  y: {type: "Out[T, D]", strided: rows, in_place: x, doc: The sums.}

tiling_keys:
  513: {name: hopper_tall, kernels: experts, when: fits_hopper and fits_tall_tiles, doc: Tiles of 8 to 160 rows on wgmma.}

gradient:
  constant: [correction_bias]
  forward:
    - {op: topk_route}
    - {op: fused_experts, with: {tiling_key: tiling_key, expected_routes: T * topk * E // R}}
