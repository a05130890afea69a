op: ll_combine
summary: Returns the rows of a low-latency dispatch to their tokens' ranks, and sums a token's rows.
doc: >
  After ll_dispatch, x is the fixed slots, and the sums and topk_weights are as in combine. With
  slot_map, x is instead by expert, as convert_dispatch_output arranged the slots, and the owner does
  the work of convert_combine_input as it sends. After ll_dispatch_by_expert, with slot_map and
  layout_range, a row returns for each route, and the origin sums weight × row in float32 in top-k
  order, so that the bits do not depend on the number of ranks. Pulling and pushing give the same
  bits. Pulling copies x to the group's buffer ll_combine_x unless it is already there.

types:
  Row: [float16, bfloat16, float32]

inputs:
  x: {type: "Row[G, C, H]", doc: "The experts' output."}
  token_slots: {type: "int32[T, K, 2]", doc: From the dispatch.}
  recv_counts: {type: "int32[rank_size]", doc: "The dispatch's recv_rows or recv_tokens."}
  slot_map: {type: "int32[rank_size * ll_max_tokens, K]", optional: true, doc: The rows of x.}
  layout_range: {type: "int64[L, rank_size]", optional: true, doc: From ll_dispatch_by_expert.}
  topk_weights:
    type: float32[T, K]
    strided: any
    optional: true
    doc: "The weights of this rank's own tokens, for the origin to apply."
  recv_topk_weights:
    type: float32[rank_size, ll_max_tokens, K]
    optional: true
    doc: "With slot_map alone, the weights that ll_dispatch delivered, for the owner to apply."
  dispatch_id: {type: "int32[1]", optional: true, since: 2, doc: "The handle's dispatch, which is compared between ranks."}

attrs:
  group: {type: group, doc: The ranks that take part.}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  phase:
    choices: [all, send, receive, announce, transfer, finish]
    default: all
    doc: The part of the exchange to launch.
  token_bound: {type: int, default: 0, since: 2, doc: "The dispatch's, which sizes the frames between nodes; 0 is none."}
  invariant:
    type: bool
    default: true
    since: 2
    doc: "By expert and between nodes, returns each route's row, for one node's bits, and not each node's sum."

require:
  - {that: ll_max_tokens > 0, else: the group was made without ll_max_tokens}
  - that: T <= ll_max_tokens
    else: "token_slots has {T} tokens, but the group's ll_max_tokens is {ll_max_tokens}"
  - {that: 1 <= K <= max_topk, else: "top-k is {K}, outside 1 to the group's max_topk of {max_topk}"}
  - that: H * itemsize(Row) <= max_row_bytes
    else: "x has rows of {H} {Row}, which is {H * itemsize(Row)} bytes, but the group holds {max_row_bytes}"
  - {that: G * C <= 2147483647, else: "x has {G * C} rows, more than 2147483647"}
  - that: has(slot_map) or (G == rank_size and C == ll_max_tokens)
    else: "x is [{G}, {C}, {H}], but the fixed slots are [{rank_size}, {ll_max_tokens}, {H}]"
  - {that: has(slot_map) or not has(layout_range), else: layout_range was given without slot_map}
  - that: not has(layout_range) or (1 <= L <= 8192 and (G == 1 or G == L))
    else: "x has {G} groups, but layout_range has {L} experts"
  - that: not has(recv_topk_weights) or (has(slot_map) and not has(layout_range))
    else: recv_topk_weights needs slot_map, and no layout_range
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but token_slots has {T} tokens"

outputs:
  y: {type: "Row[T, H]", strided: rows, doc: The sum for each of this rank's tokens.}

tiling_keys:
  80: {name: push_float16, when: Row == float16, doc: Owners write the rows to their origins.}
  81: {name: push_bfloat16, when: Row == bfloat16, doc: Owners write the rows to their origins.}
  82: {name: push_float32, when: Row == float32, doc: Owners write the rows to their origins.}
  90: {name: pull_float16, when: Row == float16, doc: Origins read their rows from the owners.}
  91: {name: pull_bfloat16, when: Row == bfloat16, doc: Origins read their rows from the owners.}
  92: {name: pull_float32, when: Row == float32, doc: Origins read their rows from the owners.}
