op: fused_experts
summary: Runs each token through its experts, and sums the weighted results.
doc: >
  For each route, h = act(gate) × up with [gate, up] = w1[e] · x, and the token gains
  weight × (w2[e] · h). With plain 8-bit weights both products run in 8 bits: a 16-bit x is
  quantised by row, or beside block scales by 128 columns, and h always by 128 columns. With packed
  weights they run in 16. A route whose id is out of range adds nothing. y may be x.

include: [common/packed.yaml, common/expert_weights.yaml, common/experts.yaml, common/shuffled.yaml, common/by_ids.yaml]

inputs:
  x: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  w1: {type: "Weight[E, N, Dw]", transposable: true, doc: "Each expert's gate rows, then its up rows; or N = I, for no gate. Unless packed, Dw = D."}
  w2: {type: "Weight[E, D, Iw]", transposable: true, doc: "The down projections. Unless packed, Iw = I."}
  topk_ids: {type: "Id[T, K]", strided: any, doc: The experts of each token.}
  topk_weights: {type: "Factor[T, K]", strided: any, doc: The weight of each route.}
  w1_scale:
    type: float32[E, N1, D1]
    optional: true
    doc: "For 8-bit weights: one an expert, one a row, or one for each block. A block's sides are 128, or in fp8 also 64 or 32. Gate rows and up rows each start a block, unless interleaved."
  w2_scale: {type: "float32[E, D2, I2]", optional: true, doc: Likewise.}
  x_scale: {type: "float32[T, S]", strided: any, optional: true, doc: "For an 8-bit x: one a row, or one for each 128 columns."}
  w1_bias: {type: "Bias[E, N]", optional: true, doc: Added before the activation.}
  w2_bias: {type: "Bias[E, D]", optional: true, doc: Added before the route's weight.}
  expert_map: {type: "int32[G]", optional: true, doc: "The expert here for each id, or -1."}

attrs:
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
    doc: >
      With G = min(g, limit) and U = u held within ±limit, clamped_swiglu is
      G × sigmoid(alpha × G) × (U + 1), swiglu_limit is silu(G) × U, and swiglu_limit_after is
      min(silu(g), limit) × U. swiglu_softcap is c(g, gate_cap) × sigmoid(g) × c(u, up_cap), where
      c(v, b) = b × tanh(v / b).
  interleaved: {type: bool, default: false, doc: Whether gate and up rows alternate.}
  alpha: {type: float, default: 1.702, doc: For clamped_swiglu.}
  limit: {type: float, default: 7.0, doc: "For clamped_swiglu, swiglu_limit and swiglu_limit_after."}
  out_dtype:
    choices: [auto, bfloat16, float16]
    default: auto
    doc: "auto is x's dtype, or bfloat16 if that has 8 bits."
  invariant: {type: bool, default: false, doc: "Allows only keys under which a row's bits do not depend on the batch."}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}
  weight_first: {type: bool, default: false, doc: "Whether a route's weight multiplies gate and up, instead of the result. With no w1_bias, that is a weight on the input."}
  max_workspace: {type: int, default: 0, doc: "In bytes, or 0 for no cap. To keep within it, tokens go in chunks."}
  expected_routes: {type: int, default: 0, doc: "About how many ids are in range, to choose a key by; 0 stands for all."}
  gate_cap: {type: float, default: 0.0, since: 2, doc: "For swiglu_softcap. 0 is no cap."}
  up_cap: {type: float, default: 0.0, since: 2, doc: Likewise.}
  identity_experts: {type: int, default: 0, since: 2, doc: "This many ids after the experts' own, or after expert_map's, add weight × x."}
  max_cores: {type: int, default: 0, since: 2, doc: "The most multiprocessors that the GEMMs take, or 0 for all."}
  weight_format:
    choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]
    default: plain
    since: 2
    doc: "Unless plain, w1 and w2 come from pack_weights, and are widened to the dtype of x."
  group_size: {type: int, default: 0, since: 2, doc: As pack_weights was given.}

require:
  - {that: max_workspace >= 0, else: "max_workspace is {max_workspace}, but cannot be negative"}
  - that: identity_experts == 0 or Row == Out
    else: "identity experts add x as it is, but x is {Row} and the result is {Out}"

outputs:
  y: {type: "Out[T, D]", strided: rows, in_place: x, doc: The sums.}

tiling_keys:
  513: {name: hopper_tall, kernels: experts, when: fits_hopper and fits_tall_tiles and not shuffled, doc: Tiles of 8 to 160 rows on wgmma.}

gradient:
  require:
    - {that: Row == Out, else: "x is {Row}, but y is {Out}"}
    - {that: not shuffled, else: the weights are shuffled}
    - {that: itemsize(Weight) == 2 or not (wants_w1 or wants_w2), else: "the weights are {Weight}; freeze them"}
  forward: [{op: fused_experts_forward, with: {tiling_key: tiling_key}}]
  backward: [{op: fused_experts_backward}]
