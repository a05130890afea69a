op: ll_dispatch_by_expert
summary: Delivers a row for each route, grouped by expert, with no count exchange.
doc: >
  ll_dispatch and convert_dispatch_output in one launch. Rows are ordered by local expert, source
  rank, token and k, and a token crosses to a rank once. Routes past the capacity are dropped and
  reported. The handle for ll_combine is token_slots, recv_tokens, slot_map and layout_range.

types:
  Row: [bfloat16, float16, float32, float8_e4m3fn, float8_e4m3fnuz, int8]
  Id: [int32, int64]
  Scale: [float32, int32]
  Layer: [bfloat16, float16, float32, int32, int64]

inputs:
  x: {type: "Row[T, H]", strided: rows, doc: This rank's tokens.}
  topk_ids: {type: "Id[T, K]", strided: any, doc: "Global expert ids; -1 is unrouted."}
  scales: {type: "Scale[T, S]", strided: any, optional: true, doc: "Scales of x, if it is quantised already."}
  layer_id:
    type: Layer[LayerRows, LayerColumns]
    optional: true
    since: 2
    doc: "What all ranks hold alike for this layer, such as its router's weights. A digest of it is compared."

attrs:
  group: {type: group, doc: The ranks that take part.}
  num_experts: {type: int, doc: Experts on all ranks together.}
  layout:
    choices: [padded, packed]
    default: padded
    doc: "padded gives each local expert a group of rows; packed puts them all in one."
  capacity:
    type: int
    default: -1
    doc: "Rows of a group; -1 is rank_size × ll_max_tokens, times top-k if packed."
  quantize:
    choices: [none, fp8, fp8_pow2, fp8_ue8m0, int8]
    default: none
    doc: What the sender makes of x, as in ll_dispatch.
  fp8: {type: dtype, default: float8_e4m3fn, doc: The flavour of fp8.}
  transpose_scales: {type: bool, default: false, doc: Makes rows the last dimension of recv_scales.}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  phase:
    choices: [all, send, receive, announce, transfer, finish]
    default: all
    doc: The part of the exchange to launch.
  token_bound: {type: int, default: 0, since: 2, doc: "The caller's bound on any rank's tokens, which is compared; 0 is none."}

require:
  - {that: ll_max_tokens > 0, else: the group was made without ll_max_tokens}
  - {that: T <= ll_max_tokens, else: "x has {T} tokens, but the group's ll_max_tokens is {ll_max_tokens}"}
  - {that: 1 <= num_experts <= 8192, else: "num_experts is {num_experts}, outside 1 to 8192"}
  - {that: 1 <= K <= max_topk, else: "top-k is {K}, outside 1 to the group's max_topk of {max_topk}"}
  - that: fp8 == float8_e4m3fn or fp8 == float8_e4m3fnuz
    else: fp8 is {fp8}, but must be float8_e4m3fn or float8_e4m3fnuz
  - that: quantize == 'none' or (itemsize(Row) > 1 and not has(scales))
    else: quantize is {quantize}, but x is quantised already
  - that: H * itemsize(Sent) <= max_row_bytes
    else: "rows of {H} {Sent} are {H * itemsize(Sent)} bytes, but the group holds {max_row_bytes}"
  - {that: W <= max_scales, else: "a row has {W} scales, but the group's max_scales is {max_scales}"}
  - {that: capacity >= -1, else: "capacity is {capacity}, but must be a number of rows or -1"}
  - {that: G * C <= 2147483647, else: "{G} groups of {C} rows are more than 2147483647"}
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but x has {T} tokens"

let:
  L: ceil_div(num_experts, rank_size)
  G: L if layout == 'padded' else 1
  C: capacity if capacity >= 0 else rank_size * ll_max_tokens * (1 if layout == 'padded' else K)
  Sent: Row if quantize == 'none' else int8 if quantize == 'int8' else fp8
  SentScale: int32 if quantize == 'fp8_ue8m0' else Scale
  W: S if quantize == 'none' else 1 if quantize == 'int8' else ceil_div(H, 512 if quantize == 'fp8_ue8m0' else 128)

outputs:
  recv_x: {type: "Sent[G, C, H]", doc: The rows. Those that no route takes are not written.}
  recv_scales:
    type: SentScale[G, W if transpose_scales else C, C if transpose_scales else W]
    when: has(scales) or quantize != 'none'
    doc: The scales of each row.
  count: {type: "int32[L]", doc: The rows of each local expert.}
  src_info: {type: "int32[G, C]", doc: "Each row's origin, as rank × ll_max_tokens + token."}
  token_slots:
    type: int32[T, K, 2]
    doc: "Each route's expert, and how many of this rank's routes to it come earlier; or -1."
  recv_tokens: {type: "int32[rank_size]", doc: The tokens that each source has.}
  slot_map:
    type: int32[rank_size * ll_max_tokens, K]
    doc: "For each origin and k, the row as group × C + index; or -1."
  layout_range:
    type: int64[L, rank_size]
    doc: "For each expert and source, first index × 2³² + rows."
  dispatch_id: {type: "int32[1]", since: 2, doc: "Names this call, for those that follow its handle."}

tiling_keys:
  75: {name: copy, when: quantize == 'none', doc: Rows travel as they are.}
  76: {name: quantise, when: quantize != 'none', doc: Rows are quantised on their way.}
