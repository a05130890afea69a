op: fused_experts_forward
summary: Gives the bits of fused_experts, and saves what its backward would compute again.
doc: It takes the arguments of fused_experts. Only weights in 16 bits give a z.

include: [common/packed.yaml, common/expert_weights.yaml, common/experts.yaml, common/shuffled.yaml, common/by_ids.yaml]

inputs:
  x: {type: "Row[T, D]", strided: rows}
  w1: {type: "Weight[E, N, Dw]", transposable: true}
  w2: {type: "Weight[E, D, Iw]", transposable: true}
  topk_ids: {type: "Id[T, K]", strided: any}
  topk_weights: {type: "Factor[T, K]", strided: any}
  w1_scale: {type: "float32[E, N1, D1]", optional: true}
  w2_scale: {type: "float32[E, D2, I2]", optional: true}
  x_scale: {type: "float32[T, S]", strided: any, optional: true}
  w1_bias: {type: "Bias[E, N]", optional: true}
  w2_bias: {type: "Bias[E, D]", optional: true}
  expert_map: {type: "int32[G]", optional: true}

attrs:
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
  interleaved: {type: bool, default: false}
  alpha: {type: float, default: 1.702}
  limit: {type: float, default: 7.0}
  out_dtype: {choices: [auto, bfloat16, float16], default: auto}
  invariant: {type: bool, default: false}
  shuffled: {type: bool, default: false}
  weight_first: {type: bool, default: false}
  max_workspace: {type: int, default: 0}
  expected_routes: {type: int, default: 0}
  gate_cap: {type: float, default: 0.0}
  up_cap: {type: float, default: 0.0}
  identity_experts: {type: int, default: 0}
  max_cores: {type: int, default: 0}
  weight_format: {choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8], default: plain}
  group_size: {type: int, default: 0}

require:
  - {that: max_workspace >= 0, else: "max_workspace is {max_workspace}, but cannot be negative"}
  - that: identity_experts == 0 or Row == Out
    else: "identity experts add x as it is, but x is {Row} and the result is {Out}"

let:
  saves_z: itemsize(Weight) == 2

outputs:
  y: {type: "Out[T, D]", strided: rows, doc: As fused_experts gives.}
  z:
    type: Row[T, K, N]
    when: saves_z
    doc: "What the activation took, before any weight: the gates and then the ups, even if w1 interleaves them. It is written only for rows that an expert here took."
