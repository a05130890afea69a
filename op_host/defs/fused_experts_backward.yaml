op: fused_experts_backward
summary: Gives the gradients of fused_experts that are asked for.
doc: >
  Sums are in float32 and in a fixed order. A clamped value has no gradient. Weights of 8 or 4 bits
  have none either: they are widened to the dtype of x in the workspace, and the forward's
  quantisation of x and h is taken as exact.

include: [common/packed.yaml, common/expert_weights.yaml, common/experts_backward.yaml, common/by_ids.yaml]

inputs:
  grad_y: {type: "Row[T, D]", strided: rows, doc: The gradient of the sums.}
  x: {type: "Row[T, D]", strided: rows, doc: "As fused_experts was given, as are all others but z."}
  w1: {type: "Weight[E, N, Dw]", transposable: true}
  w2: {type: "Weight[E, D, Iw]", transposable: true}
  topk_ids: {type: "Id[T, K]", strided: any}
  topk_weights: {type: "Factor[T, K]", strided: any}
  z: {type: "Row[T, K, N]", optional: true, doc: "From fused_experts_forward. Without it, one more GEMM computes it."}
  w1_scale: {type: "float32[E, N1, D1]", optional: true}
  w2_scale: {type: "float32[E, D2, I2]", optional: true}
  w1_bias: {type: "Bias[E, N]", optional: true}
  w2_bias: {type: "Bias[E, D]", optional: true}
  expert_map: {type: "int32[G]", optional: true}

attrs:
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
    doc: "As in fused_experts, as are all before wants_x."
  interleaved: {type: bool, default: false}
  alpha: {type: float, default: 1.702}
  limit: {type: float, default: 7.0}
  gate_cap: {type: float, default: 0.0}
  up_cap: {type: float, default: 0.0}
  max_cores: {type: int, default: 0}
  weight_format: {choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8], default: plain}
  group_size: {type: int, default: 0}
  weight_first: {type: bool, default: false}
  identity_experts: {type: int, default: 0}
  expected_routes: {type: int, default: 0}
  wants_x: {type: bool, default: true, doc: "Whether to compute that input's gradient, as are the next five."}
  wants_w1: {type: bool, default: false}
  wants_w2: {type: bool, default: false}
  wants_topk_weights: {type: bool, default: false}
  wants_w1_bias: {type: bool, default: false}
  wants_w2_bias: {type: bool, default: false}
  wants_operands: {type: bool, default: false, doc: "Whether to return grad_z and h, for experts_weight_gradient."}

outputs:
  grad_x: {type: "Row[T, D]", when: wants_x, doc: Zeros for a token with no route.}
  grad_w1: {type: "Row[E, N, D]", when: wants_w1, doc: "Zeros for an expert with no rows, as in the other weights' and biases'."}
  grad_w2: {type: "Row[E, D, I]", when: wants_w2}
  grad_topk_weights: {type: "float32[T, K]", when: wants_topk_weights, doc: Zero for an id out of range.}
  grad_w1_bias: {type: "float32[E, N]", when: wants_w1_bias}
  grad_w2_bias: {type: "float32[E, D]", when: wants_w2_bias}
  grad_z: {type: "Row[T, K, N]", when: wants_operands, doc: "The gradient of w1[e] · x. A route with no expert here is not written."}
  h: {type: "Row[T, K, I]", when: wants_operands, doc: "What w2 took, times any weight on its result. Likewise."}
