op: moe_sum_backward
summary: Gives the gradient of moe_sum's input, which is each token's row once for each route.

types:
  Row: [bfloat16, float16, float32]

inputs:
  grad_output: {type: "Row[T, D]", strided: rows, doc: The gradient of the sums.}

attrs:
  topk: {type: int, doc: Routes for each token.}

require:
  - {that: 0 <= topk <= 65536, else: "topk is {topk}, outside 0 to 65536"}
  - {that: D <= 16777216, else: "grad_output has rows of {D}, more than 16777216"}

outputs:
  grad_input: {type: "Row[T, topk, D]", doc: One row for each route.}

tiling_keys:
  710: {name: any, doc: "A wave reads a piece of a row once, and writes it for every route."}
