op: rms_norm_backward
summary: Gives the gradients of rms_norm's rows and scale.

types:
  Row: [bfloat16, float16]
  Scale: [bfloat16, float16, float32]

inputs:
  grad_y: {type: "Row[T, H]", strided: rows, doc: The gradient of the normed rows.}
  x: {type: "Row[T, H]", strided: rows, doc: "What rms_norm was given, as are the scale and the first two attributes."}
  scale: {type: "Scale[H]"}

attrs:
  epsilon: {type: float, default: 1.0e-6}
  factor: {type: float, default: 1.0}
  wants_x: {type: bool, default: false, doc: Whether to give grad_x.}
  wants_scale: {type: bool, default: false, doc: Whether to give grad_scale.}

require:
  - {that: 1 <= H <= 16777216, else: "x has {H} columns, outside 1 to 16777216"}
  - {that: T <= 16777216, else: "x has {T} rows, more than 16777216"}

outputs:
  grad_x: {type: "Row[T, H]", strided: rows, when: wants_x, doc: The gradient of x.}
  grad_scale: {type: "float32[H]", when: wants_scale, doc: The gradient of the scale.}

tiling_keys:
  760: {name: float16, when: Row == float16}
  761: {name: bfloat16, when: Row == bfloat16}
