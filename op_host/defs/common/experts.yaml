# What fused_experts and its two other forms share. An op that includes this has their weights,
# scales, activation attributes and max_cores, and defines fits_hopper.
types:
  Row: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]
  Weight: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]
  Bias: [bfloat16, float16, float32]

require:
  - {that: 1 <= D <= 1048576, else: "the hidden size is {D}, outside 1 to 1048576"}
  - {that: 1 <= I <= 1048576, else: "the intermediate size is {I}, outside 1 to 1048576"}
  - that: N == I or N == 2 * I
    else: "w1 has {N} rows an expert, but w2 has {I} columns, so it needs {2 * I}, or {I} with no gate"
  - that: N > I or not (interleaved or activation == 'clamped_swiglu')
    else: "interleaved and clamped_swiglu need a gate, but w1 has only {N} rows an expert"
  - that: N > I or not (activation == 'swiglu_limit' or activation == 'swiglu_limit_after' or activation == 'swiglu_softcap')
    else: "{activation} needs a gate, but w1 has only {N} rows an expert"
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
  - {that: max_cores >= 0, else: "max_cores is {max_cores}, but cannot be negative"}

let:
  Out: float16 if out_dtype == 'float16' or (out_dtype == 'auto' and Row == float16) else bfloat16
  w1_blocks: N1 == ceil_div(N, 128) and D1 == ceil_div(D, 128) and N1 * D1 > 1
  w2_blocks: D2 == ceil_div(D, 128) and I2 == ceil_div(I, 128) and D2 * I2 > 1
  hopper_takes_weights: >-
    D * itemsize(Weight) % 16 == 0 and I * itemsize(Weight) % 16 == 0 and
    E * max(N, D) < 2147483648 and Weight != float8_e4m3fnuz and
    (not w1_transposed or D % 64 == 0) and (not w2_transposed or I % 64 == 0)
  # A TMA box of transposed weights is 64 wide, and so cannot hold both 32 gates and their ups.
  gates_fit_one_box: not w1_transposed or interleaved or N == I

tiling_keys:
  500: {name: narrow, kernels: experts, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, kernels: experts, doc: Tiles of 64 rows.}
  502: {name: wide, kernels: experts, when: itemsize(Weight) == 2, doc: Tiles of 128 rows.}
  503: {name: hopper_narrow, kernels: experts, when: fits_hopper and gates_fit_one_box, doc: "Tiles of 16 rows on wgmma, which stream the weights."}
  504: {name: hopper_wide, kernels: experts, when: fits_hopper, doc: Tiles of 128 rows on wgmma.}
