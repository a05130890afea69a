op: linear_backward
summary: Gives the gradients of linear that are asked for.
doc: The products take a float32 grad_y or w rounded to the dtype of x, and sum in float32 in a fixed order.

types:
  Gradient: [bfloat16, float16, float32]
  Row: [bfloat16, float16]
  Weight: [bfloat16, float16, float32]

inputs:
  grad_y: {type: "Gradient[T, N]", strided: rows, doc: The gradient of the product.}
  x: {type: "Row[T, D]", strided: rows, doc: As linear was given.}
  w: {type: "Weight[N, D]", strided: rows, doc: Likewise.}

attrs:
  wants_x: {type: bool, default: true, doc: "Whether to compute that input's gradient, as are the next two."}
  wants_w: {type: bool, default: false}
  wants_bias: {type: bool, default: false}

require:
  - {that: Gradient == Row or Gradient == float32, else: "grad_y is {Gradient}, but must be float32 or, like x, {Row}"}
  - {that: Weight == Row or Weight == float32, else: "w is {Weight}, but must be float32 or, like x, {Row}"}
  - {that: 1 <= D <= 1048576, else: "x has {D} columns, outside 1 to 1048576"}
  - {that: 1 <= N <= 1048576, else: "grad_y has {N} columns, outside 1 to 1048576"}
  - {that: T <= 1073741824, else: "x has {T} rows, more than 1073741824"}

outputs:
  grad_x: {type: "Row[T, D]", when: wants_x, doc: grad_y · w}
  grad_w: {type: "Weight[N, D]", when: wants_w, doc: grad_yᵀ · x}
  grad_bias: {type: "float32[N]", when: wants_bias, doc: The sum of the rows of grad_y.}

tiling_keys:
  500: {name: narrow, kernels: experts, doc: "As in linear, as are the others."}
  501: {name: medium, kernels: experts}
  502: {name: wide, kernels: experts}
