op: linear
summary: Multiplies rows by a transposed matrix, by default with bits that do not depend on the batch.
doc: It is x · wᵀ + bias on the experts' kernels, summed in float32 and rounded once. It is for routers.

types:
  Row: [bfloat16, float16]
  Weight: [bfloat16, float16, float32]
  Bias: [bfloat16, float16, float32]

inputs:
  x: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  w: {type: "Weight[N, D]", strided: rows, doc: "The weights: in x's dtype, or in float32, whose every bit counts."}
  bias: {type: "Bias[N]", optional: true, doc: Added to every row.}

attrs:
  out_dtype: {choices: [auto, float32], default: auto, doc: auto is x's dtype.}
  invariant: {type: bool, default: true, doc: "Allows only keys under which a row's bits do not depend on the batch."}
  max_cores: {type: int, default: 0, since: 2, doc: "The most multiprocessors that keys from 500 on take, or 0 for all."}

require:
  - {that: max_cores >= 0, else: "max_cores is {max_cores}, but cannot be negative"}
  - {that: Weight == Row or Weight == float32, else: "w is {Weight}, but must be float32 or, like x, {Row}"}
  - {that: 1 <= D <= 1048576, else: "x has {D} columns, outside 1 to 1048576"}
  - {that: 1 <= N <= 1048576, else: "w has {N} rows, outside 1 to 1048576"}
  - {that: T <= 1073741824, else: "x has {T} rows, more than 1073741824"}

let:
  Out: float32 if out_dtype == 'float32' else Row
  # Otherwise many columns would have only the narrow tiles.
  fits_hopper: Weight == Row and D % 8 == 0 and (N % 32 == 0 or N <= 64)

outputs:
  y: {type: "Out[T, N]", strided: rows, doc: The product.}

tiling_keys:
  490:
    name: split_float16
    when: not invariant and Weight == float16
    doc: For a few tokens. The waves of a block share each sum.
  491:
    name: split_bfloat16
    when: not invariant and Weight == bfloat16
    doc: For a few tokens. The waves of a block share each sum.
  492: {name: float16_by_float32, when: Weight == float32 and Row == float16, doc: "As the split keys, for any number of tokens."}
  493: {name: bfloat16_by_float32, when: Weight == float32 and Row == bfloat16, doc: "As the split keys, for any number of tokens."}
  500: {name: narrow, kernels: experts, when: Weight == Row, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, kernels: experts, when: Weight == Row, doc: Tiles of 64 rows.}
  502: {name: wide, kernels: experts, when: Weight == Row, doc: Tiles of 128 rows.}
  503: {name: hopper_narrow, kernels: experts, when: fits_hopper, doc: "Tiles of 16 rows on wgmma, which stream the weights."}
  513: {name: hopper_tall, kernels: experts, when: fits_hopper and N % 32 == 0, doc: Tiles of 8 to 160 rows on wgmma.}

gradient:
  backward: [{op: linear_backward}]
