op: moe_gate_dispatch_backward
summary: Gives the gradients of moe_gate_dispatch's tokens and logits.
doc: >
  A token gets the sum of the rows of its routes that were kept, in float32 and in order. A logit gets
  the gradient of its route's weight if that route was kept and the logit is finite, and otherwise 0.

types:
  Row: [bfloat16, float16, float32]

inputs:
  gate_logits: {type: "float32[T, E]", strided: any, doc: What moe_gate_dispatch was given.}
  scatter_index: {type: "int32[K, T]", doc: "What it gave, as is the next."}
  expert_id: {type: "int32[T, K]"}
  grad_y: {type: "Row[N, D]", strided: rows, optional: true, doc: The gradient of the rows.}
  grad_combine_weights: {type: "float32[T, K]", strided: any, optional: true, doc: The gradient of the weights.}

attrs:
  use_pad: {type: bool, doc: What moe_gate_dispatch was given.}

require:
  - {that: 1 <= K <= E, else: "expert_id has {K} columns, but gate_logits has {E} experts"}
  - {that: E <= 65536, else: "gate_logits has {E} experts, more than 65536"}
  - {that: D <= 16777216, else: "grad_y has rows of {D}, more than 16777216"}
  - {that: T * K <= 2147483647, else: "there are {T} × {K} routes, which overflows int32"}

outputs:
  grad_x: {type: "Row[T, D]", strided: rows, when: has(grad_y), doc: The gradient of the tokens.}
  grad_gate_logits: {type: "float32[T, E]", when: has(grad_combine_weights), doc: The gradient of the logits.}

tiling_keys:
  730: {name: float16, when: Row == float16}
  731: {name: bfloat16, when: Row == bfloat16}
  732: {name: float32, when: Row == float32}
