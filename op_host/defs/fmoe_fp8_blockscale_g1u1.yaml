op: fmoe_fp8_blockscale_g1u1
summary: Runs gated fp8 experts with a scale for each block of 128 × 128.
doc: >
  As fmoe_g1u1. Each product of depth 128 is multiplied by its two scales, and summed in float32.

include: [common/fmoe.yaml]

types:
  Row: [float8_e4m3fn, float8_e4m3fnuz]

inputs:
  input: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  gate: {type: "Row[E, 2 * I, D]", doc: "Gate rows, then up rows."}
  down: {type: "Row[E, D, I]", doc: The second weights.}
  sorted_token_ids: {type: "int32[P]", doc: "From moe_sorting, as are the next three."}
  sorted_weights: {type: "float32[P]"}
  sorted_expert_ids: {type: "int32[ceil_div(P, block_size)]"}
  num_valid_ids: {type: "int32[V]"}
  input_scale: {type: "float32[ceil_div(D, 128), T]", strided: any, doc: "One for each 128 columns, transposed."}
  fc1_scale: {type: "float32[E, I // 64, ceil_div(D, 128)]", doc: One for each block of gate.}
  fc2_scale: {type: "float32[E, ceil_div(D, 128), I // 128]", doc: One for each block of down.}
  fc2_smooth_scale: {type: "float32[E, I]", optional: true, doc: Multiplies h before it is quantised.}

attrs:
  topk: {type: int, doc: The routes of a token.}
  activation: {choices: [silu, gelu, gelu_tanh], default: silu}
  block_size: {type: int, default: 32, doc: That of moe_sorting.}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}

require:
  - {that: I % 128 == 0, else: "the intermediate size is {I}, but block scales need a multiple of 128"}
  - that: not shuffled or (D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"

let:
  fits_hopper: hopper_takes_sizes and Row != float8_e4m3fnuz

outputs:
  y: {type: "bfloat16[T, D]", strided: rows, in_place: input, doc: "The weighted sums. It is overwritten, and need not start at zero."}
