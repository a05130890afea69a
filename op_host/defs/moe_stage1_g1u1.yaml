op: moe_stage1_g1u1
summary: Runs the first half of gated 8-bit experts, and gives a row for each listed route.
doc: >
  y[t, j] = act(gate) × up. With block scales y is quantised too, by 128 columns. With ksplit it is
  gate and up themselves, in float32. Blocks then share 2^ksplit slices of the depth, or fewer if
  it is short, whose sums are added in order. Each slice needs a workspace of y's size. Rows of routes
  that are not listed are not written.

types:
  Row: [float8_e4m3fn, float8_e4m3fnuz, int8]

inputs:
  input: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  w1: {type: "Row[E, N, D]", doc: "Gate rows, then up rows."}
  sorted_token_ids: {type: "int32[P]", doc: "From moe_sorting, as are the next two."}
  sorted_expert_ids: {type: "int32[ceil_div(P, block_m)]"}
  num_valid_ids: {type: "int32[V]"}
  a1_scale: {type: "float32[Groups, T]", strided: any, doc: "The scales of input, transposed."}
  w1_scale: {type: "float32[E, N // 128 if blocks else N, Groups]", doc: The scales of w1.}
  sorted_weights: {type: "float32[P]", optional: true, doc: Multiplies gate and up.}

attrs:
  topk: {type: int, doc: The routes of a token.}
  activation: {choices: [silu, gelu, gelu_tanh], default: silu}
  quant_type: {choices: [per_token, per_128x128], default: per_token, doc: What shares a scale.}
  block_m: {type: int, default: 32, doc: The block size of moe_sorting.}
  ksplit: {type: int, default: 0, doc: "Above 0, the depth is split and the activation is left to the caller."}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}

require:
  - {that: N % 2 == 0, else: "w1 has {N} rows an expert, which cannot be half gate and half up"}
  - that: 1 <= E <= 65536 and 1 <= D <= 1048576 and 1 <= I <= 1048576
    else: "there are {E} experts of {D} by {I}, outside 1 to 65536 and 1 to 1048576"
  - {that: 1 <= topk <= 127, else: "topk is {topk}, outside 1 to 127"}
  - {that: 1 <= block_m <= 65536, else: "block_m is {block_m}, outside 1 to 65536"}
  - {that: V >= 1, else: num_valid_ids is empty}
  - {that: "T < 16777216 and max(T * topk, P) <= 1073741824", else: "{T} tokens in lists of {P} are too many"}
  - {that: ksplit >= 0, else: "ksplit is {ksplit}, but cannot be negative"}
  - {that: not blocks or I % 128 == 0, else: "the intermediate size is {I}, but block scales need a multiple of 128"}
  - that: not shuffled or (D % 32 == 0 and N % 16 == 0)
    else: "shuffled weights need multiples of 16 rows and 32 columns, but w1 has {N} and {D}"

let:
  I: N // 2
  blocks: quant_type == 'per_128x128'
  Groups: ceil_div(D, 128) if blocks else 1
  Out: float32 if ksplit > 0 else Row if blocks else bfloat16

outputs:
  y: {type: "Out[T, topk, N if ksplit > 0 else I]", doc: The rows.}
  y_scale: {type: "float32[T, topk, I // 128]", when: blocks and ksplit == 0, doc: Their scales.}

tiling_keys:
  500: {name: narrow, kernels: experts, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, kernels: experts, doc: Tiles of 64 rows.}
