# What fused_experts shares with its ops for training: routes that topk_ids names.
types:
  Id: [int32, int64]
  Factor: [float32, bfloat16, float16]

require:
  - {that: 1 <= E <= 65536, else: "there are {E} experts, outside 1 to 65536"}
  - that: not has(expert_map) or E <= G <= 65536
    else: "expert_map has {G} entries, outside {E} to 65536"
  - {that: K >= 1, else: topk_ids has no columns}
  - {that: T * K <= 1073741824, else: "there are {T * K} routes, more than 1073741824"}
  - {that: 0 <= identity_experts <= 65536, else: "identity_experts is {identity_experts}, outside 0 to 65536"}
