op: combine_backward
summary: Gives the gradient of an unweighted combine's rows.
doc: It is a dispatch that follows the handle, with zeros in the rows past those that arrive.

types:
  Row: [bfloat16, float16, float32]

inputs:
  grad_y: {type: "Row[T, H]", strided: rows, doc: The gradient of this rank's sums.}
  token_slots: {type: "int32[T, K, 2]", doc: The handle's slots.}
  rank_counts: {type: "int32[rank_size, rank_size]", doc: The handle's counts.}
  dispatch_id: {type: "int32[1]", optional: true, doc: "The handle's dispatch, which is compared between ranks."}

attrs:
  group: {type: group, doc: The ranks that take part.}
  rows: {type: int, symbolic: true, doc: The rows that combine was given.}
  blocks: {type: int, default: 0, doc: "Blocks to use, equal on all ranks; 0 is the group's setting."}
  token_bound: {type: int, default: 0, doc: "The combine's, which sizes the frames between nodes; 0 is none."}
  exact: {type: bool, default: false, doc: As in combine.}

require:
  - {that: 0 <= rows <= 2147483647, else: "rows is {rows}, outside 0 to 2147483647"}

outputs:
  grad_x: {type: "Row[rows, H]", doc: The gradient of each row.}

tiling_keys:
  750: {name: any, doc: "A dispatch, and a launch that clears the rest."}
