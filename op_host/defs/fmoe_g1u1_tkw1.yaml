op: fmoe_g1u1_tkw1
summary: Runs gated fp8 experts, with each route's weight applied before the activation.
doc: >
  As fmoe_g1u1, with h = act(weight × gate) × (weight × up), and an unweighted sum.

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
  input_scale: {type: "float32[T]", doc: One for each row of input.}
  fc1_scale: {type: "float32[E, 2 * I]", doc: One for each row of gate.}
  fc2_scale: {type: "float32[E, D]", doc: One for each row of down.}

attrs:
  topk: {type: int, doc: The routes of a token.}
  activation: {choices: [silu, gelu, gelu_tanh], default: silu}
  block_size: {type: int, default: 32, doc: That of moe_sorting.}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}

require:
  - that: not shuffled or (D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"

let:
  fits_hopper: hopper_takes_sizes and Row != float8_e4m3fnuz

outputs:
  y: {type: "bfloat16[T, D]", strided: rows, in_place: input, doc: "The weighted sums. It is overwritten, and need not start at zero."}
