op: moe_sum
summary: Sums the rows of each token's routes.
doc: >
  output[t] is the sum over j of input[t, j], in float32 and in order of j, rounded once.

types:
  Row: [bfloat16, float16, float32]

inputs:
  input: {type: "Row[T, K, D]", strided: rows, doc: One row for each route.}

require:
  - {that: K <= 65536, else: "input has {K} routes a token, more than 65536"}
  - {that: D <= 16777216, else: "input has rows of {D}, more than 16777216"}

outputs:
  output: {type: "Row[T, D]", strided: rows, doc: One row for each token.}

tiling_keys:
  320: {name: float16, when: Row == float16}
  321: {name: bfloat16, when: Row == bfloat16}
  322: {name: float32, when: Row == float32}

gradient:
  backward: [{op: moe_sum_backward, with: {topk: K}}]
