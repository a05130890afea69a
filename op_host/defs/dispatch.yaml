op: dispatch
summary: Sends each token to the ranks that hold its experts.
doc: >
  One row arrives for each token and rank, ordered by source rank and then by token. Given only
  topk_ids, the op lays out the tokens and exchanges the counts itself, and returns a handle:
  token_slots_out and rank_counts_out. Given a handle, from an earlier call or from dispatch_layout
  and notify_dispatch, it follows that routing. Outputs have a fixed capacity and the row count
  stays on the device, so the host never waits. An output that is the group's buffer of the same
  name is not copied.

types:
  Row: [bfloat16, float16, float32, float8_e4m3fn, float8_e4m3fnuz, int8]
  Id: [int32, int64]
  Scale: [float32, int32]
  Layer: [bfloat16, float16, float32, int32, int64]

inputs:
  x: {type: "Row[T, H]", strided: rows, doc: This rank's tokens.}
  topk_ids: {type: "Id[T, K]", strided: any, optional: true, doc: "Global expert ids; -1 is unrouted."}
  topk_weights: {type: "float32[T, K]", strided: any, optional: true, doc: Routing weights.}
  scales: {type: "Scale[T, S]", strided: any, optional: true, doc: "Scales of x, plain or packed."}
  token_slots: {type: "int32[T, K, 2]", optional: true, doc: The handle's slots.}
  rank_counts: {type: "int32[rank_size, rank_size]", optional: true, doc: The handle's counts.}
  layer_id:
    type: Layer[LayerRows, LayerColumns]
    optional: true
    since: 2
    doc: "What all ranks hold alike for this layer, such as its router's weights. A digest of it is compared."
  dispatch_id: {type: "int32[1]", optional: true, since: 2, doc: "The handle's dispatch, which is compared between ranks."}

attrs:
  group: {type: group, doc: The ranks that take part.}
  num_experts: {type: int, doc: Experts on all ranks together.}
  capacity: {type: int, default: -1, doc: "Rows of the outputs; -1 is the worst case, rank_size × max_tokens."}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  phase:
    choices: [all, send, receive, announce, transfer, finish]
    default: all
    doc: The part of the exchange to launch.
  token_bound: {type: int, default: 0, since: 2, doc: "The caller's bound on any rank's tokens, which is compared; 0 is none."}
  exact: {type: bool, default: false, since: 2, doc: "Between nodes and outside a graph, waits on the host in order to send no padding."}

require:
  - that: has(topk_ids) or has(token_slots)
    else: it needs topk_ids, or a handle in token_slots and rank_counts
  - that: has(token_slots) == has(rank_counts)
    else: a handle is both token_slots and rank_counts, but only one was given
  - that: has(topk_ids) or not has(topk_weights)
    else: topk_weights was given without topk_ids
  - {that: 1 <= num_experts <= 8192, else: "num_experts is {num_experts}, outside 1 to 8192"}
  - {that: T <= max_tokens, else: "x has {T} tokens, but the group's max_tokens is {max_tokens}"}
  - that: H * itemsize(Row) <= max_row_bytes
    else: "x has rows of {H} {Row}, which is {H * itemsize(Row)} bytes, but the group holds {max_row_bytes}"
  - {that: 1 <= K <= max_topk, else: "top-k is {K}, outside 1 to the group's max_topk of {max_topk}"}
  - {that: S <= max_scales, else: "scales has {S} columns, but the group's max_scales is {max_scales}"}
  - that: -1 <= capacity <= rank_size * max_tokens
    else: "capacity is {capacity}, outside 0 to rank_size × max_tokens = {rank_size * max_tokens}"
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but x has {T} tokens"
  - {that: has(token_slots) or not has(dispatch_id), else: dispatch_id was given without a handle}

let:
  C: rank_size * max_tokens if capacity < 0 else capacity
  L: ceil_div(num_experts, rank_size)

outputs:
  recv_x: {type: "Row[C, H]", doc: The received rows. Those past recv_rows are unspecified.}
  recv_topk_ids:
    type: Id[C, K]
    when: has(topk_ids)
    doc: Local expert ids; -1 for experts of other ranks, and in rows past recv_rows.
  recv_topk_weights:
    type: float32[C, K]
    when: has(topk_weights)
    doc: Routing weights; 0 for experts of other ranks.
  recv_scales: {type: "Scale[C, S]", when: has(scales), doc: The scales of each row.}
  recv_src: {type: "int32[C]", doc: "Each row's origin, as rank × max_tokens + token."}
  recv_rows: {type: "int32[1]", doc: The number of rows received.}
  recv_tokens_per_expert:
    type: int32[L]
    when: not has(token_slots)
    doc: Routes received by each local expert.
  token_slots_out:
    type: int32[T, K, 2]
    when: not has(token_slots)
    doc: The handle's slots, as dispatch_layout gives them.
  rank_counts_out:
    type: int32[rank_size, rank_size]
    when: not has(token_slots)
    doc: The handle's counts, by source and destination.
  dispatch_id_out:
    type: int32[1]
    when: not has(token_slots)
    since: 2
    doc: "Names this call, for those that follow its handle."

tiling_keys:
  30: {name: one_lays_out, when: not has(token_slots), doc: The first block lays out the tokens.}
  31: {name: all_lay_out, when: not has(token_slots), doc: Every block lays out a share of the tokens.}
  32: {name: replay, when: has(token_slots), doc: Follows a handle.}

gradient:
  constant: [layer_id]
  require:
    - {that: phase == 'all', else: "phase is {phase}, not all"}
    - {that: not wants_x or itemsize(Row) > 1, else: "x is {Row}"}
    - that: not wants_topk_weights or 4 * K <= max_row_bytes
      else: "a row of topk_weights has {4 * K} bytes, but the group holds {max_row_bytes}"
  backward:
    - op: combine
      with:
        x: grad_recv_x
        token_slots: &slots token_slots if has(token_slots) else token_slots_out
        rank_counts: &counts rank_counts if has(token_slots) else rank_counts_out
        dispatch_id: &id dispatch_id if has(token_slots) else dispatch_id_out
        topk_weights: None
      gives: {y: grad_x}
    - {op: mask_routes, with: {values: grad_recv_topk_weights, topk_ids: recv_topk_ids}}
    - op: combine
      with: {x: masked, token_slots: *slots, rank_counts: *counts, dispatch_id: *id, topk_weights: None}
      gives: {y: grad_topk_weights}
