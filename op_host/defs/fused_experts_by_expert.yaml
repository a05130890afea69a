op: fused_experts_by_expert
summary: Runs rows that are already grouped by expert through their experts.
doc: >
  It takes the by-expert layouts of the exchange as they are, and computes as fused_experts does,
  with no weights and no sum. Padded has G = E, and expert e's rows are x[e, :count[e]]. Packed has
  G = 1, and each expert's rows follow those of the one before. Other rows are neither read nor
  written, and a count is held to the rows that there are. y may be x.

types:
  Row: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]
  Weight: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]
  Bias: [bfloat16, float16, float32]

inputs:
  x: {type: "Row[G, C, D]", strided: rows, doc: The rows.}
  w1: {type: "Weight[E, N, D]", doc: "Each expert's gate rows, then its up rows; or N = I, for no gate."}
  w2: {type: "Weight[E, D, I]", doc: The down projections.}
  count: {type: "int32[E]", doc: The rows of each expert.}
  w1_scale:
    type: float32[E, N1, D1]
    optional: true
    doc: "For 8-bit weights: one an expert, one a row, or one for each block of 128 × 128."
  w2_scale: {type: "float32[E, D2, I2]", optional: true, doc: Likewise.}
  x_scale: {type: "float32[G, C, S]", strided: rows, optional: true, doc: "For an 8-bit x: one a row, or one for each 128 columns."}
  w1_bias: {type: "Bias[E, N]", optional: true, doc: Added before the activation.}
  w2_bias: {type: "Bias[E, D]", optional: true, doc: Added to the result.}

attrs:
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu]
    default: silu
    doc: "clamped_swiglu is g × sigmoid(alpha × g) × (u + 1), with g ≤ limit and −limit ≤ u ≤ limit."
  interleaved: {type: bool, default: false, doc: Whether gate and up rows alternate.}
  alpha: {type: float, default: 1.702, doc: For clamped_swiglu.}
  limit: {type: float, default: 7.0, doc: For clamped_swiglu.}
  out_dtype:
    choices: [auto, bfloat16, float16]
    default: auto
    doc: "auto is x's dtype, or bfloat16 if that has 8 bits."
  invariant: {type: bool, default: false, doc: "Allows only keys under which a row's bits do not depend on the batch."}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}
  expected_rows: {type: int, default: 0, doc: "About the sum of count, to choose a key by; 0 stands for C."}

require:
  - {that: 1 <= E <= 65536, else: "there are {E} experts, outside 1 to 65536"}
  - {that: 1 <= D <= 1048576, else: "the hidden size is {D}, outside 1 to 1048576"}
  - {that: 1 <= I <= 1048576, else: "the intermediate size is {I}, outside 1 to 1048576"}
  - that: N == I or N == 2 * I
    else: "w1 has {N} rows an expert, but w2 has {I} columns, so it needs {2 * I}, or {I} with no gate"
  - that: N > I or not (interleaved or activation == 'clamped_swiglu')
    else: "interleaved and clamped_swiglu need a gate, but w1 has only {N} rows an expert"
  - that: Row == Weight or itemsize(Row) > itemsize(Weight)
    else: "x is {Row}, but the weights are {Weight}"
  - that: has(w1_scale) == has(w2_scale) == (itemsize(Weight) == 1)
    else: "the weights are {Weight}, and w1_scale and w2_scale go with 8-bit weights: both, or else neither"
  - that: has(x_scale) == (itemsize(Row) == 1)
    else: "x is {Row}, and x_scale goes with an 8-bit x and no other"
  - that: not has(x_scale) or S == 1 or S == ceil_div(D, 128)
    else: "x_scale has {S} columns, but must have 1 or {ceil_div(D, 128)}"
  - that: not has(w1_scale) or w1_blocks or (D1 == 1 and (N1 == 1 or N1 == N))
    else: "w1_scale is [{E}, {N1}, {D1}], but must end in [1, 1], [{N}, 1] or [{ceil_div(N, 128)}, {ceil_div(D, 128)}]"
  - that: not has(w2_scale) or w2_blocks or (I2 == 1 and (D2 == 1 or D2 == D))
    else: "w2_scale is [{E}, {D2}, {I2}], but must end in [1, 1], [{D}, 1] or [{ceil_div(D, 128)}, {ceil_div(I, 128)}]"
  - that: not w1_blocks or N == I or interleaved or I % 128 == 0
    else: "with block scales, w1's up rows must start a block of 128, but they start at {I}"
  - that: not shuffled or (N % 16 == 0 and D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"
  - {that: G == 1 or G == E, else: "x has {G} groups of rows, but must have 1, or one for each of {E} experts"}
  - {that: G * C <= 1073741824, else: "x has {G * C} rows, more than 1073741824"}

let:
  Out: float16 if out_dtype == 'float16' or (out_dtype == 'auto' and Row == float16) else bfloat16
  w1_blocks: N1 == ceil_div(N, 128) and D1 == ceil_div(D, 128) and N1 * D1 > 1
  w2_blocks: D2 == ceil_div(D, 128) and I2 == ceil_div(I, 128) and D2 * I2 > 1
  fits_hopper: >-
    not shuffled and N > I and D * itemsize(Weight) % 16 == 0 and
    I * itemsize(Weight) % 16 == 0 and E * max(N, D) < 2147483648 and Weight != int8 and Weight != float8_e4m3fnuz

outputs:
  y: {type: "Out[G, C, D]", strided: rows, in_place: x, doc: A row for each row in use.}

tiling_keys:
  500: {name: narrow, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, doc: Tiles of 64 rows.}
  502: {name: wide, when: itemsize(Weight) == 2, doc: Tiles of 128 rows.}
  503: {name: hopper_narrow, when: fits_hopper, doc: "Tiles of 16 rows on wgmma, which stream the weights."}
  504: {name: hopper_wide, when: fits_hopper, doc: Tiles of 128 rows on wgmma.}
