op: fused_experts_by_expert_backward
summary: Gives the gradients of fused_experts_by_expert that are asked for.
doc: It computes as fused_experts_backward does. Rows that are not in use are not read.

include: [common/packed.yaml, common/expert_weights.yaml, common/experts_backward.yaml, common/by_counts.yaml]

inputs:
  grad_y: {type: "Row[G, C, D]", strided: rows, doc: The gradient of the result.}
  x: {type: "Row[G, C, D]", strided: rows, doc: "As fused_experts_by_expert was given, as are all others but z."}
  w1: {type: "Weight[E, N, Dw]", transposable: true}
  w2: {type: "Weight[E, D, Iw]", transposable: true}
  count: {type: "int32[E]"}
  row_weights: {type: "Factor[G, C]", strided: any, optional: true}
  z: {type: "Row[G, C, N]", optional: true, doc: "From fused_experts_by_expert_forward. Without it, one more GEMM computes it."}
  w1_scale: {type: "float32[E, N1, D1]", optional: true}
  w2_scale: {type: "float32[E, D2, I2]", optional: true}
  w1_bias: {type: "Bias[E, N]", optional: true}
  w2_bias: {type: "Bias[E, D]", optional: true}

attrs:
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
    doc: "As in fused_experts_by_expert, as are all before wants_x."
  interleaved: {type: bool, default: false}
  alpha: {type: float, default: 1.702}
  limit: {type: float, default: 7.0}
  gate_cap: {type: float, default: 0.0}
  up_cap: {type: float, default: 0.0}
  max_cores: {type: int, default: 0}
  weight_format: {choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8], default: plain}
  group_size: {type: int, default: 0}
  expected_rows: {type: int, default: 0}
  wants_x: {type: bool, default: true, doc: "Whether to compute that input's gradient, as are the next five."}
  wants_w1: {type: bool, default: false}
  wants_w2: {type: bool, default: false}
  wants_row_weights: {type: bool, default: false}
  wants_w1_bias: {type: bool, default: false}
  wants_w2_bias: {type: bool, default: false}
  wants_operands: {type: bool, default: false, doc: "Whether to return grad_z and h, for experts_weight_gradient."}

require:
  - {that: has(row_weights) or not wants_row_weights, else: "wants_row_weights is set, but there are no row_weights"}

outputs:
  grad_x: {type: "Row[G, C, D]", when: wants_x, doc: Zeros in rows that are not in use.}
  grad_w1: {type: "Row[E, N, D]", when: wants_w1, doc: "Zeros for an expert with no rows, as in the other weights' and biases'."}
  grad_w2: {type: "Row[E, D, I]", when: wants_w2}
  grad_row_weights: {type: "float32[G, C]", when: wants_row_weights, doc: Zero for a row that is not in use.}
  grad_w1_bias: {type: "float32[E, N]", when: wants_w1_bias}
  grad_w2_bias: {type: "float32[E, D]", when: wants_w2_bias}
  grad_z: {type: "Row[G, C, N]", when: wants_operands, doc: "The gradient of w1[e] · x. A row that is not in use is not written."}
  h: {type: "Row[G, C, I]", when: wants_operands, doc: "What w2 took, times any weight on its result. Likewise."}
