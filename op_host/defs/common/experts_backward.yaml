# What the backward ops of the experts share. An op includes this after expert_weights.yaml.
types:
  Row: [bfloat16, float16]

require:
  - that: itemsize(Weight) == 2 or not (wants_w1 or wants_w2)
    else: "the weights are {Weight}, but only those in bfloat16 or float16 have a gradient"
  - {that: has(w1_bias) or not wants_w1_bias, else: "wants_w1_bias is set, but there is no w1_bias"}
  - {that: has(w2_bias) or not wants_w2_bias, else: "wants_w2_bias is set, but there is no w2_bias"}

let:
  # Each matrix is read along both of its axes.
  fits_hopper: D % 64 == 0 and I % 64 == 0 and E * max(N, D) < 2147483648

tiling_keys:
  500: {name: narrow, kernels: experts, doc: "As in fused_experts, as are the others."}
  501: {name: medium, kernels: experts}
  502: {name: wide, kernels: experts}
  503: {name: hopper_narrow, kernels: experts, when: fits_hopper}
  504: {name: hopper_wide, kernels: experts, when: fits_hopper}
  510: {name: hopper_narrow_transposed, kernels: experts, when: fits_hopper}
