op: topk_route_backward
summary: Gives the gradient of a router's logits from that of its weights, for every top-k op.
doc: >
  The choice is held fixed, so biases and groups play no part. The attributes are topk_route's. A
  route that has no expert adds nothing, and a NaN logit has gradient 0.

types:
  Logit: [float32, float16, bfloat16]
  Id: [int32, int64]
  Scale: [float32, float16, bfloat16]

inputs:
  grad_topk_weights: {type: "float32[T, K]", strided: any, doc: The gradient of the weights.}
  logits: {type: "Logit[T, R]", strided: rows, doc: The router's logits.}
  topk_ids: {type: "Id[T, K]", strided: any, doc: The experts that the router gave.}
  expert_scale: {type: "Scale[R]", optional: true, doc: What the router was given.}

attrs:
  renormalize: {type: bool, default: false, doc: Whether a token's weights were divided by their sum.}
  scoring_func: {choices: [softmax, sigmoid, sqrt_softplus], default: softmax, doc: How logits became scores.}
  routed_scaling_factor: {type: float, default: 1.0, doc: What multiplied the weights.}
  logit_cap: {type: float, default: 0.0, doc: "The cap on the logits, or 0 for none."}
  wants_expert_scale: {type: bool, default: false, doc: Whether to give grad_expert_scale.}

require:
  - {that: 1 <= R <= 8192, else: "there are {R} experts, outside 1 to 8192"}
  - {that: T <= 16777216, else: "there are {T} tokens, more than 16777216"}
  - {that: 1 <= K <= 32, else: "topk_ids has {K} columns, outside 1 to 32"}
  - {that: has(expert_scale) or not wants_expert_scale, else: wants_expert_scale needs an expert_scale}

outputs:
  grad_logits: {type: "Logit[T, R]", strided: rows, doc: The gradient of the logits.}
  grad_expert_scale: {type: "float32[R]", when: wants_expert_scale, doc: The gradient of expert_scale.}

tiling_keys:
  700: {name: any, doc: A wave takes a token.}
