# What fused_experts and its other forms share. An op that includes this, after expert_weights.yaml,
# has x_scale and out_dtype, and defines fits_hopper.
types:
  Row: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8]

require:
  - that: has(x_scale) == (itemsize(Row) == 1)
    else: "x is {Row}, and x_scale goes with an 8-bit x and no other"
  - that: not has(x_scale) or S == 1 or S == ceil_div(D, 128)
    else: "x_scale has {S} columns, but must have 1 or {ceil_div(D, 128)}"

let:
  Out: float16 if out_dtype == 'float16' or (out_dtype == 'auto' and Row == float16) else bfloat16
  hopper_takes_weights: >-
    not small_blocks and
    D * itemsize(Weight) % 16 == 0 and I * itemsize(Weight) % 16 == 0 and
    E * max(N, D) < 2147483648 and Weight != float8_e4m3fnuz and
    (not w1_transposed or D % 64 == 0) and (not w2_transposed or I % 64 == 0)
  # A TMA box of transposed weights is 64 wide, and so cannot hold both 32 gates and their ups.
  gates_fit_one_box: not w1_transposed or interleaved or N == I
  fits_tall_tiles: itemsize(Weight) == 2 and not (w1_transposed or w2_transposed) and D % 32 == 0 and I % 32 == 0

tiling_keys:
  500: {name: narrow, kernels: experts, when: not packed, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, kernels: experts, when: not packed, doc: Tiles of 64 rows.}
  502: {name: wide, kernels: experts, when: itemsize(Weight) == 2, doc: Tiles of 128 rows.}
  503: {name: hopper_narrow, kernels: experts, when: not packed and fits_hopper and gates_fit_one_box, doc: "Tiles of 16 rows on wgmma, which stream the weights."}
  504: {name: hopper_wide, kernels: experts, when: not packed and fits_hopper, doc: Tiles of 128 rows on wgmma.}
  505: {name: packed_narrow, kernels: experts, when: packed, doc: "Tiles of 16 rows, which stream packed weights."}
  506: {name: packed_wide, kernels: experts, when: packed, doc: "Tiles of 32 to 96 rows, for packed weights."}
  507: {name: hopper_packed_narrow, kernels: experts, when: packed and fits_hopper, doc: "Tiles of 8 rows on wgmma, which stream packed weights."}
  508: {name: hopper_packed_medium, kernels: experts, when: packed and fits_hopper, doc: "Tiles of 8 to 80 rows on wgmma, for packed weights."}
  509: {name: hopper_packed_wide, kernels: experts, when: packed and fits_hopper, doc: "Tiles of 8 to 160 rows on wgmma, for packed weights."}
  510:
    name: hopper_narrow_transposed
    kernels: experts
    when: fits_hopper and (w1_transposed or w2_transposed)
    doc: Key 503 with twice the columns, which reads transposed weights in longer runs.
  511: {name: hopper_packed_short, kernels: experts, when: packed and fits_hopper, doc: "Tiles of 8 to 32 rows on wgmma, for packed weights."}
  512: {name: hopper_packed_thin, kernels: experts, when: packed and fits_hopper, doc: Key 507 with twice the columns.}
