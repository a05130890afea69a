op: combine_by_expert
summary: Sums the experts' rows on their rank, returns them, and sums a token's rows.
doc: >
  convert_combine_input and then combine, in one call. The owner sums weight × row over a token's
  routes in float32, in order of k, and rounds once. The origin pulls the result from the owner's
  combine buffer, or has it pushed, adds the ranks' results and rounds again. A slot outside
  [0, G × C) adds nothing.

types:
  Row: [float16, bfloat16, float32]

inputs:
  packed_x: {type: "Row[G, C, H]", strided: rows, doc: "The experts' output, padded or packed."}
  slot_map: {type: "int32[N, K]", doc: "For each token that arrived, and perhaps more, each route's row."}
  token_slots: {type: "int32[T, K, 2]", doc: The handle's slots.}
  rank_counts: {type: "int32[rank_size, rank_size]", doc: The handle's counts.}
  recv_topk_weights: {type: "float32[N, K]", strided: any, optional: true, doc: The received weights; 1 if absent.}
  dispatch_id: {type: "int32[1]", optional: true, since: 2, doc: "The handle's dispatch, which is compared between ranks."}

attrs:
  group: {type: group, doc: The ranks that take part.}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  phase:
    choices: [all, send, receive, announce, transfer, finish]
    default: all
    doc: The part of the exchange to launch.
  token_bound: {type: int, default: 0, since: 2, doc: "The dispatch's, which sizes the frames between nodes; 0 is none."}

require:
  - {that: T <= max_tokens, else: "token_slots has {T} tokens, but the group's max_tokens is {max_tokens}"}
  - that: H * itemsize(Row) <= max_row_bytes
    else: "packed_x has rows of {H} {Row}, which is {H * itemsize(Row)} bytes, but the group holds {max_row_bytes}"
  - {that: 1 <= K <= 32, else: "top-k is {K}, outside 1 to 32"}
  - {that: G * C <= 2147483647, else: "packed_x has {G} × {C} rows, which overflows int32"}
  - that: token_bound == 0 or T <= token_bound <= 2147483647
    else: "token_bound is {token_bound}, but token_slots has {T} tokens"

outputs:
  y: {type: "Row[T, H]", strided: rows, doc: The sum for each of this rank's tokens.}

tiling_keys:
  45: {name: pull_float16, when: Row == float16, doc: Owners sum into their buffers for the origins to read.}
  46: {name: pull_bfloat16, when: Row == bfloat16, doc: Owners sum into their buffers for the origins to read.}
  47: {name: pull_float32, when: Row == float32, doc: Owners sum into their buffers for the origins to read.}
  55: {name: push_float16, when: Row == float16, doc: Owners write the sums to their origins.}
  56: {name: push_bfloat16, when: Row == bfloat16, doc: Owners write the sums to their origins.}
  57: {name: push_float32, when: Row == float32, doc: Owners write the sums to their origins.}
