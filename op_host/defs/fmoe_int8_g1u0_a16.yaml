op: fmoe_int8_g1u0_a16
summary: Runs int8 experts with no gate on 16-bit tokens.
doc: >
  As fmoe_int8_g1u0. It smooths and quantises the token of each route itself, with one scale a route.

include: [common/fmoe.yaml]

inputs:
  input: {type: "bfloat16[T, D]", strided: rows, doc: The tokens.}
  gate: {type: "int8[E, I, D]", doc: The first weights.}
  down: {type: "int8[E, D, I]", doc: The second weights.}
  sorted_token_ids: {type: "int32[P]", doc: "From moe_sorting, as are the next three."}
  sorted_weights: {type: "float32[P]"}
  sorted_expert_ids: {type: "int32[ceil_div(P, block_size)]"}
  num_valid_ids: {type: "int32[V]"}
  fc1_scale: {type: "float32[E, I]", doc: One for each row of gate.}
  fc2_scale: {type: "float32[E, D]", doc: One for each row of down.}
  fc1_smooth_scale: {type: "float32[E, D]", doc: Multiplies a token before it is quantised.}
  fc2_smooth_scale: {type: "float32[E, I]", doc: Multiplies h before it is quantised.}

attrs:
  topk: {type: int, doc: The routes of a token.}
  activation: {choices: [silu, gelu, gelu_tanh], default: silu}
  block_size: {type: int, default: 32, doc: That of moe_sorting.}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}

require:
  - that: not shuffled or (D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"

let:
  fits_hopper: hopper_takes_sizes

outputs:
  y: {type: "bfloat16[T, D]", strided: rows, in_place: input, doc: "The weighted sums. It is overwritten, and need not start at zero."}
