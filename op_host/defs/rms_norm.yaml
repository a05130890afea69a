op: rms_norm
summary: Divides each row by its root mean square, and scales each column.
doc: >
  y = x / sqrt(mean(x²) + epsilon) × (scale × factor), in float32 and rounded once. It is for the
  norms inside a layer, before a router or after latent experts. A row's bits do not depend on the batch.

types:
  Row: [bfloat16, float16]
  Scale: [bfloat16, float16, float32]

inputs:
  x: {type: "Row[T, H]", strided: rows, doc: The rows.}
  scale: {type: "Scale[H]", doc: Multiplies each column.}

attrs:
  epsilon: {type: float, default: 1.0e-6, doc: Added to the mean square.}
  factor: {type: float, default: 1.0, doc: Multiplies the scale.}

require:
  - {that: 1 <= H <= 16777216, else: "x has {H} columns, outside 1 to 16777216"}
  - {that: T <= 16777216, else: "x has {T} rows, more than 16777216"}

outputs:
  y: {type: "Row[T, H]", strided: rows, doc: The normed rows.}

tiling_keys:
  601: {name: float16, when: Row == float16}
  602: {name: bfloat16, when: Row == bfloat16}

gradient:
  backward: [{op: rms_norm_backward}]
