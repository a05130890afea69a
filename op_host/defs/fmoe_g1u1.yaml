op: fmoe_g1u1
summary: Runs gated 8-bit experts on quantised rows.
doc: >
  As fmoe, with h = act(gate) × up, which is quantised by 128 columns. With fc2_smooth_scale each
  route has a row of its own, j × T + t, as quantize writes it.

include: [common/fmoe.yaml]

types:
  Row: [float8_e4m3fn, float8_e4m3fnuz, int8]

inputs:
  input: {type: "Row[R, D]", doc: The rows.}
  gate: {type: "Row[E, 2 * I, D]", doc: "Gate rows, then up rows."}
  down: {type: "Row[E, D, I]", doc: The second weights.}
  sorted_token_ids: {type: "int32[P]", doc: "From moe_sorting, as are the next three."}
  sorted_weights: {type: "float32[P]"}
  sorted_expert_ids: {type: "int32[ceil_div(P, block_size)]"}
  num_valid_ids: {type: "int32[V]"}
  input_scale: {type: "float32[R]", doc: One for each row of input.}
  fc1_scale: {type: "float32[E, 2 * I]", doc: One for each row of gate.}
  fc2_scale: {type: "float32[E, D]", doc: One for each row of down.}
  fc2_smooth_scale: {type: "float32[E, I]", optional: true, doc: Multiplies h before it is quantised.}

attrs:
  topk: {type: int, doc: The routes of a token.}
  activation: {choices: [silu, gelu, gelu_tanh], default: silu}
  block_size: {type: int, default: 32, doc: That of moe_sorting.}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}

require:
  - that: not has(fc2_smooth_scale) or R == T * topk
    else: "input has {R} rows, which is not a multiple of topk, {topk}"
  - that: not shuffled or (D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"

let:
  T: R // topk if has(fc2_smooth_scale) else R
  fits_hopper: hopper_takes_sizes and Row != float8_e4m3fnuz

outputs:
  y: {type: "bfloat16[T, D]", strided: rows, doc: "The weighted sums. It is overwritten, and need not start at zero."}
