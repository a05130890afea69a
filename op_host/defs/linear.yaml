op: linear
summary: Multiplies rows by a transposed matrix, by default with bits that do not depend on the batch.
doc: It is x · wᵀ + bias on the experts' kernels, summed in float32 and rounded once. It is for routers.

types:
  Row: [bfloat16, float16]
  Bias: [bfloat16, float16, float32]

inputs:
  x: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  w: {type: "Row[N, D]", strided: rows, doc: The weights.}
  bias: {type: "Bias[N]", optional: true, doc: Added to every row.}

attrs:
  out_dtype: {choices: [auto, float32], default: auto, doc: auto is x's dtype.}
  invariant: {type: bool, default: true, doc: "Allows only keys under which a row's bits do not depend on the batch."}

require:
  - {that: 1 <= D <= 1048576, else: "x has {D} columns, outside 1 to 1048576"}
  - {that: 1 <= N <= 1048576, else: "w has {N} rows, outside 1 to 1048576"}
  - {that: T <= 1073741824, else: "x has {T} rows, more than 1073741824"}

let:
  Out: float32 if out_dtype == 'float32' else Row

outputs:
  y: {type: "Out[T, N]", strided: rows, doc: The product.}

tiling_keys:
  490:
    name: split_float16
    when: not invariant and Row == float16
    doc: For a few tokens. The waves of a block share each sum.
  491:
    name: split_bfloat16
    when: not invariant and Row == bfloat16
    doc: For a few tokens. The waves of a block share each sum.
  500: {name: narrow, kernels: experts, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, kernels: experts, doc: Tiles of 64 rows.}
  502: {name: wide, kernels: experts, doc: Tiles of 128 rows.}
