op: fmoe
summary: Runs 16-bit experts with no gate, on the routes that moe_sorting has listed.
doc: >
  For each listed route, the token gains weight × (down[e] · act(gate[e] · x)).

include: [common/fmoe.yaml]

types:
  Row: [bfloat16, float16]

inputs:
  input: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  gate: {type: "Row[E, I, D]", doc: The first weights.}
  down: {type: "Row[E, D, I]", doc: The second weights.}
  sorted_token_ids: {type: "int32[P]", doc: "From moe_sorting, as are the next three."}
  sorted_weights: {type: "float32[P]"}
  sorted_expert_ids: {type: "int32[ceil_div(P, block_size)]"}
  num_valid_ids: {type: "int32[V]"}

attrs:
  topk: {type: int, doc: The routes of a token.}
  activation: {choices: [silu, gelu, gelu_tanh], default: gelu}
  block_size: {type: int, default: 32, doc: That of moe_sorting.}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}

require:
  - that: not shuffled or (D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"

let:
  fits_hopper: hopper_takes_sizes

outputs:
  y: {type: "Row[T, D]", strided: rows, in_place: input, doc: "The weighted sums. It is overwritten, and need not start at zero."}

tiling_keys:
  502: {name: wide, kernels: experts, doc: Tiles of 128 rows.}
