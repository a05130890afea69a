op: experts_weight_gradient
summary: Sums the outer products of two rows over each expert's routes.
doc: >
  It is one weight gradient of the experts' backward ops, for a caller that wants
  it later or in float32. With their wants_operands, grad_z and x give that of w1, and grad_y and h
  that of w2. Swapping the two rows gives the transpose. Routes come from topk_ids, as in
  fused_experts, or from count, as in fused_experts_by_expert, whose G and C are T and K here.

types:
  Row: [bfloat16, float16]
  Id: [int32, int64]

inputs:
  grad_out: {type: "Row[T, Kg, M]", strided: rows, doc: "The gradient of what the weights gave: a row for each route, or with Kg = 1 for each token."}
  x: {type: "Row[T, Kx, N]", strided: rows, doc: "What the weights took, likewise."}
  topk_ids: {type: "Id[T, Ki]", strided: any, optional: true, doc: The experts of each token.}
  count: {type: "int32[num_experts]", optional: true, doc: The rows of each expert.}
  expert_map: {type: "int32[G]", optional: true, doc: "The expert here for each id, or -1."}
  into: {type: "float32[num_experts, M, N]", optional: true, mutable: true, doc: "If given, the sums are added to it."}

attrs:
  num_experts: {type: int, doc: The experts here.}
  max_cores: {type: int, default: 0, doc: As in fused_experts.}

require:
  - {that: has(topk_ids) != has(count), else: "it needs topk_ids or count, and not both"}
  - {that: has(topk_ids) or not has(expert_map), else: "expert_map goes with topk_ids, and not with count"}
  - {that: 1 <= num_experts <= 65536, else: "num_experts is {num_experts}, outside 1 to 65536"}
  - that: not has(expert_map) or num_experts <= G <= 65536
    else: "expert_map has {G} entries, outside {num_experts} to 65536"
  - {that: 1 <= M <= 1048576, else: "grad_out has {M} columns, outside 1 to 1048576"}
  - {that: 1 <= N <= 1048576, else: "x has {N} columns, outside 1 to 1048576"}
  - that: has(topk_ids) or T == 1 or T == num_experts
    else: "x has {T} groups of rows, but must have 1, or one for each of {num_experts} experts"
  - {that: has(topk_ids) or Kg == Kx, else: "grad_out has {Kg} rows a group, but x has {Kx}"}
  - {that: Kg == K or Kg == 1, else: "grad_out has {Kg} rows a token, but must have 1 or {K}"}
  - {that: Kx == K or Kx == 1, else: "x has {Kx} rows a token, but must have 1 or {K}"}
  - {that: T * K <= 1073741824, else: "there are {T * K} routes, more than 1073741824"}
  - {that: max_cores >= 0, else: "max_cores is {max_cores}, but cannot be negative"}

let:
  K: Ki if has(topk_ids) else Kx
  fits_hopper: M % 8 == 0 and N % 8 == 0

outputs:
  grad_w: {type: "Row[num_experts, M, N]", when: not has(into), doc: Zeros for an expert with no rows.}

tiling_keys:
  502: {name: wide, kernels: experts, doc: Tiles of 128 × 128.}
  504: {name: hopper_wide, kernels: experts, when: fits_hopper, doc: Tiles of 128 × 256 on wgmma.}
