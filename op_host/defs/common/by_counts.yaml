# What fused_experts_by_expert shares with its ops for training: G groups of C rows.
types:
  Factor: [float32, bfloat16, float16]

require:
  - {that: 1 <= E <= 65536, else: "there are {E} experts, outside 1 to 65536"}
  - {that: G == 1 or G == E, else: "x has {G} groups of rows, but must have 1, or one for each of {E} experts"}
  - {that: G * C <= 1073741824, else: "x has {G * C} rows, more than 1073741824"}
