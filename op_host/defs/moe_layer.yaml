op: moe_layer
summary: "Runs a whole layer: router, top-k, dispatch, experts, combine and shared experts."
doc: >
  It is made of linear, the top-k ops, the exchange and the expert ops, whose definitions say what
  each argument of the same name may be. Without a group, w1 and w2 hold all the experts. On a group
  they hold this rank's, and every rank calls. Up to ll_max_tokens, token_bound selects the
  low-latency exchange. Tokens for plain 8-bit experts are quantised once,
  by 128 columns, before they are sent.

types:
  Row: [bfloat16, float16]
  Weight: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8, uint8]
  Shared: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8, uint8]
  Bias: [bfloat16, float16, float32]
  Router: [bfloat16, float16, float32]
  RouterBias: [bfloat16, float16, float32]
  RouterScale: [bfloat16, float16, float32]
  Correction: [float32, float16, bfloat16]
  Gate: [bfloat16, float16, float32]
  Down: [bfloat16, float16, float32]
  Up: [bfloat16, float16, float32]
  LatentScale: [bfloat16, float16, float32]
  Factor: [float32, bfloat16, float16]
  Id: [int32, int64]
  Given: [int32, int64]
  Token: [int32, int64]
  Layer: [bfloat16, float16, float32, int32, int64]

inputs:
  x: {type: "Row[T, H]", strided: rows, doc: This rank's tokens.}
  w1: {type: "Weight[E, N, Dw]", transposable: true, doc: "The routed experts here, as in fused_experts; as are the next five."}
  w2: {type: "Weight[E, D, Iw]", transposable: true}
  w1_scale: {type: "float32[E, N1, D1]", optional: true}
  w2_scale: {type: "float32[E, D2, I2]", optional: true}
  w1_bias: {type: "Bias[E, N]", optional: true}
  w2_bias: {type: "Bias[E, D]", optional: true}
  router: {type: "Router[R, H]", optional: true, doc: "Gives the logits, in float32."}
  router_bias: {type: "RouterBias[R]", optional: true, doc: Added to them.}
  router_scale: {type: "RouterScale[H]", optional: true, doc: "If given, the router sees each token at length 1, times this."}
  correction_bias: {type: "Correction[R]", optional: true, doc: "As in topk_route, as are the next five."}
  expert_scale: {type: "float32[R]", optional: true}
  given_ids: {type: "Given[V, topk]", strided: any, optional: true}
  token_ids: {type: "Token[T]", optional: true}
  padding: {type: "bool[T]", optional: true}
  num_tokens: {type: "int32[1]", optional: true}
  topk_ids: {type: "Id[T, K]", strided: any, optional: true, doc: "Each token's experts, in place of a router; -1 is unrouted."}
  topk_weights: {type: "Factor[T, K]", strided: any, optional: true, doc: Their weights.}
  shared_w1: {type: "Shared[1, Ns, Hs]", transposable: true, optional: true, doc: "All shared experts, side by side as one; with the next three."}
  shared_w2: {type: "Shared[1, H, Is]", transposable: true, optional: true}
  shared_w1_scale: {type: "float32[1, Ns1, Hs1]", optional: true}
  shared_w2_scale: {type: "float32[1, Hs2, Is2]", optional: true}
  shared_gate: {type: "Gate[1, H]", strided: rows, optional: true, doc: The sigmoid of its product with a token multiplies their result.}
  latent_down: {type: "Down[D, H]", strided: rows, optional: true, doc: Projects tokens to the routed experts' width.}
  latent_up: {type: "Up[H, D]", strided: rows, optional: true, doc: Projects their sum back.}
  latent_scale: {type: "LatentScale[D]", optional: true, doc: "If given, rms_norm with this scale comes before latent_up."}
  layer_id:
    type: Layer[LayerRows, LayerColumns]
    optional: true
    doc: "What all ranks hold alike for this layer. A digest of it is compared. Default: router."

attrs:
  group: {type: group, optional: true, doc: The ranks that take part.}
  token_bound: {type: int, default: 0, symbolic: true, doc: "A bound on any rank's tokens, equal on all; 0 is the group's max_tokens, and between nodes makes the normal mode exact."}
  num_experts: {type: int, default: 0, doc: "Routed experts on all ranks together; 0 is E × rank_size."}
  invariant: {type: bool, default: false, doc: Whether a token's bits must not depend on the batch or the number of ranks.}
  max_workspace: {type: int, default: 0, doc: "A cap in bytes, or 0 for none. It costs time, and changes no bits."}
  topk: {type: int, default: 0, doc: "As in topk_route, as are the next eight."}
  renormalize: {type: bool, default: false}
  scoring_func: {choices: [softmax, sigmoid, sqrt_softplus], default: softmax}
  num_expert_group: {type: int, default: 1}
  topk_group: {type: int, default: 1}
  routed_scaling_factor: {type: float, default: 1.0}
  group_best: {type: int, default: 0}
  bias_on_logits: {type: bool, default: false}
  logit_cap: {type: float, default: 0.0}
  router_norm: {type: float, default: 0.0, doc: The epsilon of the norm that router_scale brings.}
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
    doc: "As in fused_experts, as are the next eight."
  interleaved: {type: bool, default: false}
  alpha: {type: float, default: 1.702}
  limit: {type: float, default: 7.0}
  gate_cap: {type: float, default: 0.0}
  up_cap: {type: float, default: 0.0}
  weight_format:
    choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]
    default: plain
  group_size: {type: int, default: 0}
  identity_experts: {type: int, default: 0}
  weight_on_input: {type: bool, default: false, doc: "Whether a route's weight multiplies the token, and not the result."}
  latent_norm: {type: float, default: 0.0, doc: The epsilon of the norm that latent_scale brings.}
  shared_scale: {type: float, default: 1.0, doc: Multiplies the shared experts' result.}
  shared_activation:
    choices: [same, silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: same
    doc: "same is the routed experts', with its constants."
  shared_limit: {type: float, default: 7.0, doc: The limit of a shared_activation.}
  shared_weight_format:
    choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]
    default: plain
  shared_group_size: {type: int, default: 0}
  overlap:
    type: bool
    default: false
    doc: "Whether rows travel beside the GEMMs, within a node: the second sends each route's row home as it goes, and in a large batch the first starts on those that have landed. It is equal on all ranks, and changes no bits."
  max_cores: {type: int, default: 0, doc: As in fused_experts.}

require:
  - {that: has(router) != has(topk_ids), else: "it needs a router or topk_ids, and not both"}
  - {that: has(topk_ids) == has(topk_weights), else: "topk_ids and topk_weights go together, but only one was given"}
  - that: >-
      has(router) or not (has(router_bias) or has(router_scale) or has(correction_bias) or
      has(expert_scale) or has(given_ids) or has(token_ids))
    else: topk_ids replace the router, so none of its tensors can be given
  - that: has(shared_w1) == has(shared_w2)
    else: "shared_w1 and shared_w2 go together, but only one was given"
  - that: has(shared_w1) or not (has(shared_w1_scale) or has(shared_w2_scale) or has(shared_gate))
    else: the shared experts' scales and gate need shared_w1
  - that: has(latent_down) == has(latent_up)
    else: "latent_down and latent_up go together, but only one was given"
  - {that: has(latent_up) or not has(latent_scale), else: latent_scale needs latent_up}
  - {that: has(latent_up) or D == H, else: "w2 has {D} rows an expert, but x has {H} columns"}
  - that: not (weight_on_input and has(w1_bias))
    else: weight_on_input cannot go with w1_bias
  - {that: max_workspace >= 0, else: "max_workspace is {max_workspace}, but cannot be negative"}
  - {that: 0 <= identity_experts <= 65536, else: "identity_experts is {identity_experts}, outside 0 to 65536"}
  - {that: 1 <= all_experts <= 65536, else: "there are {all_experts} experts, outside 1 to 65536"}
  - that: E == held
    else: "w1 has {E} experts, but of {all_experts}, rank {rank} of {rank_size} holds {held}"
  - that: not has(router) or R == all_experts + identity_experts
    else: "router has {R} rows, but there are {all_experts + identity_experts} experts; w1 has the {E} of rank {rank} of {rank_size}"
  - {that: choices >= 1, else: "top-k is {choices}, but must be at least 1"}
  - {that: T * choices <= 1073741824, else: "there are {T * choices} routes, more than 1073741824"}

let:
  all_experts: num_experts or E * rank_size
  per_rank: ceil_div(all_experts, rank_size)
  held: max(min(all_experts - rank * per_rank, per_rank), 0)
  choices: topk if has(router) else K

outputs:
  y: {type: "Row[T, H]", strided: rows, doc: "The result for each token; zero for a padded one."}

tiling_keys:
  600: {name: composed, doc: Each op in it picks its own key.}
