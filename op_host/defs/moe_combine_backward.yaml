op: moe_combine_backward
summary: Gives the gradients of moe_combine's rows and weights.
doc: >
  A row of x gets weight × grad_y[t] from each route that read it, summed in float32 in the order of
  the routes, and is zero if none did. A weight gets the product of grad_y[t] with its route's row,
  or 0 if its index is outside the rows.

types:
  Row: [bfloat16, float16, float32]
  Weight: [float32, bfloat16, float16]
  Index: [int32, int64]

inputs:
  grad_y: {type: "Row[T, D]", strided: rows, doc: The gradient of the sums.}
  combine_weights: {type: "Weight[T, K]", strided: any, doc: "What moe_combine was given, as are the next two."}
  scatter_index: {type: "Index[T, K]", strided: any}
  x: {type: "Row[rows, D]", strided: rows, optional: true, doc: Only the weights' gradient needs it.}

attrs:
  rows: {type: int, symbolic: true, doc: The rows of x.}
  wants_x: {type: bool, default: false, doc: Whether to give grad_x.}
  wants_combine_weights: {type: bool, default: false, doc: Whether to give grad_combine_weights.}

require:
  - that: Weight == float32 or Weight == Row
    else: "combine_weights is {Weight}, but must be float32 or, as grad_y is, {Row}"
  - {that: has(x) or not wants_combine_weights, else: wants_combine_weights needs x}
  - {that: rows >= 0, else: "rows is {rows}, but cannot be negative"}
  - {that: T * K <= 1073741824, else: "there are {T * K} routes, more than 1073741824"}
  - {that: D <= 16777216, else: "grad_y has rows of {D}, more than 16777216"}

outputs:
  grad_x: {type: "Row[rows, D]", strided: rows, when: wants_x, doc: The gradient of x.}
  grad_combine_weights: {type: "float32[T, K]", when: wants_combine_weights, doc: The gradient of the weights.}

tiling_keys:
  720: {name: float16, when: Row == float16}
  721: {name: bfloat16, when: Row == bfloat16}
  722: {name: float32, when: Row == float32}
