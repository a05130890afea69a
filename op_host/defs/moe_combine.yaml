op: moe_combine
summary: Gathers the rows of each token's routes, and sums them with their weights.
doc: >
  y[t] is the sum over j of combine_weights[t, j] × x[scatter_index[t, j]], in float32 and in order
  of j, rounded once. A route with weight 0, or with an index outside [0, N), adds nothing, and its
  row is not read. This is the inverse of moe_gate_dispatch, whose scatter_index is [K, T]: pass
  its transpose, which need not be copied.

types:
  Row: [bfloat16, float16, float32]
  Weight: [float32, bfloat16, float16]
  Index: [int32, int64]

inputs:
  x: {type: "Row[N, D]", strided: rows, doc: The experts' output rows.}
  combine_weights: {type: "Weight[T, K]", strided: any, doc: "Routing weights, float32 or of x's dtype."}
  scatter_index: {type: "Index[T, K]", strided: any, doc: Each route's row of x.}

require:
  - that: Weight == float32 or Weight == Row
    else: "combine_weights is {Weight}, but must be float32 or, as x is, {Row}"
  - {that: K <= 65536, else: "combine_weights has {K} columns, more than 65536"}
  - {that: D <= 16777216, else: "x has rows of {D}, more than 16777216"}

outputs:
  y: {type: "Row[T, D]", strided: rows, doc: One row for each token.}

tiling_keys:
  350: {name: float16, when: Row == float16}
  351: {name: bfloat16, when: Row == bfloat16}
  352: {name: float32, when: Row == float32}

gradient:
  backward:
    - {op: moe_combine_backward, with: {rows: N, x: x if wants_combine_weights else None}}
