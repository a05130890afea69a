op: combine
summary: Returns each received row to its token's rank, and sums a token's rows.
doc: >
  The inverse of dispatch. Sums are in float32, in the order in which a token's routes first name
  each rank, and are rounded once; an unrouted token gives zeros. With topk_weights, the token's own
  rank multiplies each row by the sum of the weights of the routes to that row's rank. Pulling and
  pushing give the same bits. Pulling copies x to the group's combine buffer unless it is already
  there. Between nodes, each node's sum is rounded once more.

types:
  Row: [float16, bfloat16, float32]

inputs:
  x: {type: "Row[N, H]", strided: rows, doc: "A row for each that dispatch received, and perhaps more."}
  token_slots: {type: "int32[T, K, 2]", doc: The handle's slots.}
  rank_counts: {type: "int32[rank_size, rank_size]", doc: The handle's counts.}
  topk_weights: {type: "float32[T, K]", strided: any, optional: true, doc: The weights of this rank's own tokens.}
  dispatch_id: {type: "int32[1]", optional: true, since: 2, doc: "The handle's dispatch, which is compared between ranks."}

attrs:
  group: {type: group, doc: The ranks that take part.}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  phase:
    choices: [all, send, receive, announce, transfer, finish]
    default: all
    doc: The part of the exchange to launch.
  token_bound: {type: int, default: 0, since: 2, doc: "The dispatch's, which sizes the frames between nodes; 0 is none."}
  exact: {type: bool, default: false, since: 2, doc: "Between nodes and outside a graph, waits on the host in order to send no padding."}

require:
  - {that: T <= max_tokens, else: "token_slots has {T} tokens, but the group's max_tokens is {max_tokens}"}
  - that: H * itemsize(Row) <= max_row_bytes
    else: "x has rows of {H} {Row}, which is {H * itemsize(Row)} bytes, but the group holds {max_row_bytes}"
  - {that: 1 <= K <= 32, else: "top-k is {K}, outside 1 to 32"}
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but token_slots has {T} tokens"

outputs:
  y: {type: "Row[T, H]", strided: rows, in_place: x, doc: The sum for each of this rank's tokens.}

tiling_keys:
  40: {name: pull_float16, when: Row == float16, doc: Origins read their rows from the owners.}
  41: {name: pull_bfloat16, when: Row == bfloat16, doc: Origins read their rows from the owners.}
  42: {name: pull_float32, when: Row == float32, doc: Origins read their rows from the owners.}
  50: {name: push_float16, when: Row == float16, doc: Owners write the rows to their origins.}
  51: {name: push_bfloat16, when: Row == bfloat16, doc: Owners write the rows to their origins.}
  52: {name: push_float32, when: Row == float32, doc: Owners write the rows to their origins.}

gradient:
  require:
    - {that: phase == 'all', else: "phase is {phase}, not all"}
    - {that: not has(topk_weights), else: "it was given topk_weights; dispatch those, and let the experts apply them"}
  backward: [{op: combine_backward, with: {rows: N}}]
