op: ll_dispatch
summary: Sends each token into fixed slots on the ranks that hold its experts, with no count exchange.
doc: >
  Each source has ll_max_tokens slots on every rank, and fills the first recv_rows[source] of them in
  token order, a row for each token. The handle for ll_combine is token_slots and recv_rows. An output
  that is the group's buffer of its name, with "ll_" before it, is not copied.

types:
  Row: [bfloat16, float16, float32, float8_e4m3fn, float8_e4m3fnuz, int8]
  Id: [int32, int64]
  Scale: [float32, int32]
  Layer: [bfloat16, float16, float32, int32, int64]

inputs:
  x: {type: "Row[T, H]", strided: rows, doc: This rank's tokens.}
  topk_ids: {type: "Id[T, K]", strided: any, doc: "Global expert ids; -1 is unrouted."}
  topk_weights: {type: "float32[T, K]", strided: any, optional: true, doc: Routing weights.}
  scales: {type: "Scale[T, S]", strided: any, optional: true, doc: "Scales of x, if it is quantised already."}
  layer_id:
    type: Layer[LayerRows, LayerColumns]
    optional: true
    since: 2
    doc: "What all ranks hold alike for this layer, such as its router's weights. A digest of it is compared."

attrs:
  group: {type: group, doc: The ranks that take part.}
  num_experts: {type: int, doc: Experts on all ranks together.}
  quantize:
    choices: [none, fp8, fp8_pow2, fp8_ue8m0, int8]
    default: none
    doc: >
      What the sender makes of x. fp8 has the scale max(largest magnitude, 1e-4) / qmax for each 128
      columns; fp8_pow2 rounds that up to a power of two; fp8_ue8m0 also packs four exponents in an
      int32, the first lowest. int8 has a scale for each token, as in the op quantize.
  fp8: {type: dtype, default: float8_e4m3fn, doc: The flavour of fp8.}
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
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but x has {T} tokens"

let:
  Sent: Row if quantize == 'none' else int8 if quantize == 'int8' else fp8
  SentScale: int32 if quantize == 'fp8_ue8m0' else Scale
  W: S if quantize == 'none' else 1 if quantize == 'int8' else ceil_div(H, 512 if quantize == 'fp8_ue8m0' else 128)

outputs:
  recv_x: {type: "Sent[rank_size, ll_max_tokens, H]", doc: The rows. Unused slots are unspecified.}
  recv_topk_ids:
    type: Id[rank_size, ll_max_tokens, K]
    doc: Local expert ids; -1 for experts of other ranks, and in unused slots.
  recv_topk_weights:
    type: float32[rank_size, ll_max_tokens, K]
    when: has(topk_weights)
    doc: Routing weights; 0 where the id is -1.
  recv_scales:
    type: SentScale[rank_size, ll_max_tokens, W]
    when: has(scales) or quantize != 'none'
    doc: The scales of each row.
  recv_src:
    type: int32[rank_size, ll_max_tokens]
    doc: "Each row's origin, as rank × ll_max_tokens + token; -1 in unused slots."
  recv_rows: {type: "int32[rank_size]", doc: The slots that each source filled.}
  token_slots: {type: "int32[T, K, 2]", doc: "Each route's rank and slot, or -1."}
  dispatch_id: {type: "int32[1]", since: 2, doc: "Names this call, for those that follow its handle."}

tiling_keys:
  70: {name: copy, when: quantize == 'none', doc: Rows travel as they are.}
  71: {name: quantise, when: quantize != 'none', doc: Rows are quantised on their way.}
