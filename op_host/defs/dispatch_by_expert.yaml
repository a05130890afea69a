op: dispatch_by_expert
summary: Sends each token to the ranks that hold its experts, and regroups it there by expert.
doc: >
  dispatch and then convert_dispatch_output, in one call. A token crosses to a rank once. Routes
  past the capacity are dropped, counted and reported. The handle for combine_by_expert is slot_map,
  token_slots, rank_counts and recv_topk_weights.

types:
  Row: [bfloat16, float16, float32, float8_e4m3fn, float8_e4m3fnuz, int8]
  Id: [int32, int64]
  Scale: [float32, int32]
  Layer: [bfloat16, float16, float32, int32, int64]

inputs:
  x: {type: "Row[T, H]", strided: rows, doc: This rank's tokens.}
  topk_ids: {type: "Id[T, K]", strided: any, doc: "Global expert ids; -1 is unrouted."}
  topk_weights: {type: "float32[T, K]", strided: any, optional: true, doc: Routing weights.}
  scales: {type: "Scale[T, S]", strided: any, optional: true, doc: "Scales of x, plain or packed."}
  layer_id:
    type: Layer[LayerRows, LayerColumns]
    optional: true
    since: 2
    doc: "What all ranks hold alike for this layer, such as its router's weights. A digest of it is compared."

attrs:
  group: {type: group, doc: The ranks that take part.}
  num_experts: {type: int, doc: Experts on all ranks together.}
  layout: {choices: [padded, packed], default: padded, doc: Whether each expert has a group of its own.}
  capacity:
    type: int
    default: -1
    doc: "Rows of a group; -1 is rank_size × max_tokens, times top-k if packed."
  transpose_scales: {type: bool, default: false, doc: "Whether packed_scales is [G, S, C]."}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  phase:
    choices: [all, send, receive, announce, transfer, finish]
    default: all
    doc: The part of the exchange to launch.
  token_bound: {type: int, default: 0, since: 2, doc: "The caller's bound on any rank's tokens, which is compared; 0 is none."}

require:
  - {that: 1 <= num_experts <= 8192, else: "num_experts is {num_experts}, outside 1 to 8192"}
  - {that: T <= max_tokens, else: "x has {T} tokens, but the group's max_tokens is {max_tokens}"}
  - that: H * itemsize(Row) <= max_row_bytes
    else: "x has rows of {H} {Row}, which is {H * itemsize(Row)} bytes, but the group holds {max_row_bytes}"
  - {that: 1 <= K <= max_topk, else: "top-k is {K}, outside 1 to the group's max_topk of {max_topk}"}
  - {that: S <= max_scales, else: "scales has {S} columns, but the group's max_scales is {max_scales}"}
  - {that: -1 <= capacity <= 2147483647, else: "capacity is {capacity}, outside 0 to 2147483647"}
  - {that: N * K <= 1073741824, else: "{N} rows of top-{K} could arrive, more than 1073741824 routes"}
  - {that: G * C <= 2147483647, else: "packed_x would have {G} × {C} rows, which overflows int32"}
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but x has {T} tokens"

let:
  N: rank_size * max_tokens
  L: ceil_div(num_experts, rank_size)
  G: L if layout == 'padded' else 1
  C: capacity if capacity >= 0 else N if layout == 'padded' else N * K

outputs:
  packed_x: {type: "Row[G, C, H]", doc: The rows by expert. Those that no route takes are not written.}
  packed_scales:
    type: Scale[G, S if transpose_scales else C, C if transpose_scales else S]
    when: has(scales)
    doc: Their scales.
  count: {type: "int32[L]", doc: The rows that each local expert was given.}
  src_info: {type: "int32[G, C]", doc: "Each row's origin, as rank × max_tokens + token; -1 where no route lands."}
  layout_range:
    type: int64[L, rank_size]
    doc: For each expert and source rank, begin << 32 | count, with begin counted within the group.
  slot_map: {type: "int32[N, K]", doc: "For each token that arrived and each k, the row g × C + i; or -1."}
  dropped: {type: "int32[1]", doc: The number of routes that did not fit.}
  recv_rows: {type: "int32[1]", doc: The number of tokens that arrived.}
  token_slots: {type: "int32[T, K, 2]", doc: "The handle's slots, as dispatch_layout gives them."}
  rank_counts: {type: "int32[rank_size, rank_size]", doc: "The handle's counts, by source and destination."}
  recv_topk_weights:
    type: float32[N, K]
    when: has(topk_weights)
    doc: The weights of slot_map's routes. Rows past recv_rows are unspecified.
  dispatch_id: {type: "int32[1]", since: 2, doc: "Names this call, for those that follow its handle."}

tiling_keys:
  35: {name: one_lays_out, doc: The first block lays out the tokens.}
  36: {name: all_lay_out, doc: Every block lays out a share of the tokens.}
