op: moe_gate_dispatch
summary: Selects each token's experts, and copies its row to those that have capacity left.
doc: >
  The k largest of gate_logits + corr_bias win, the lower expert on a tie and NaN last; no softmax
  is applied. Each expert's routes are ranked from r = 0, by (j, t) with use_pad and by (t, j)
  without, and those with r ≥ capacity are dropped. With use_pad, a route's row is
  expert × capacity + r. Without it, runs follow each other, and a dropped route leaves a row of
  zeros.

types:
  Row: [bfloat16, float16, float32]

inputs:
  x: {type: "Row[T, D]", strided: rows, doc: The tokens.}
  gate_logits: {type: "float32[T, E]", strided: any, doc: The weight of each token and expert.}
  corr_bias: {type: "float32[E]", optional: true, doc: Added for the selection only.}

attrs:
  k: {type: int, doc: Experts for each token.}
  capacity: {type: int, doc: The most routes that an expert takes.}
  use_pad: {type: bool, doc: Whether every expert gets `capacity` rows.}

require:
  - {that: 1 <= k <= E, else: "k is {k}, but gate_logits has {E} experts"}
  - {that: E <= 65536, else: "gate_logits has {E} experts, more than 65536"}
  - {that: capacity >= 1, else: "capacity is {capacity}, but must be at least 1"}
  - {that: D <= 16777216, else: "x has rows of {D}, more than 16777216"}
  - {that: T * k <= 2147483647, else: "there are {T} × {k} routes, which overflows int32"}
  - that: not use_pad or capacity <= 2147483647 // E
    else: "y would have {E} × {capacity} rows, which overflows int32"

let:
  N: E * capacity if use_pad else T * k

outputs:
  y: {type: "Row[N, D]", doc: "Each kept route's token; other rows are zero."}
  combine_weights: {type: "float32[T, k]", doc: "The unbiased gate_logits; 0 if dropped or not finite."}
  scatter_index: {type: "int32[k, T]", doc: "Each route's row of y; 0 if dropped."}
  expert_offset: {type: "int64[E]", doc: "Routes to each expert and those before it, dropped ones included."}
  expert_id: {type: "int32[T, k]", doc: "The selection, dropped routes included."}

tiling_keys:
  340: {name: recount, doc: "Sorts in one launch, where every block counts all routes."}
  341: {name: table, doc: "Sorts in two launches: blocks count their shares, then place them."}
  342: {name: scan, doc: "Sorts in three launches: the second sums the blocks' counts."}

gradient:
  constant: [corr_bias]
  backward:
    - {op: moe_gate_dispatch_backward, with: {grad_combine_weights: None}, gives: {grad_x: grad_x}}
    - {op: moe_gate_dispatch_backward, with: {grad_y: None}, gives: {grad_gate_logits: grad_gate_logits}}
