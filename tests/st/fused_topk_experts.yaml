# Two tokens take one launch to be routed and sorted on any platform, and 17 take two.
- &common
  case_name: Test_FusedTopkExperts_softmax
  op: FusedTopkExperts
  calc_expect_func_file: goldens/experts.py
  error_threshold: [0.01, 0]
  tiling_key: all
  input_desc:
    - {name: x, type: bfloat16, shape: [[0, 32], [2, 32], [17, 32]], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [3, 32, 32], value_range: [-0.5, 0.5]}
    - {name: w2, type: bfloat16, shape: [3, 32, 16], value_range: [-0.4, 0.4]}
    - {name: logits, type: float32, shape: [[0, 3], [2, 3], [17, 3]], value_range: [-2, 2], row_padding: 1}
  attr: {topk: 2}

- <<: *common
  case_name: Test_FusedTopkExperts_tall_tiles
  tiling_key: hopper_tall
  input_desc:
    - {name: x, type: bfloat16, shape: [[1, 32], [17, 32]], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [3, 64, 32], value_range: [-0.5, 0.5]}
    - {name: w2, type: bfloat16, shape: [3, 32, 32], value_range: [-0.3, 0.3]}
    - {name: logits, type: float32, shape: [[1, 3], [17, 3]], value_range: [-2, 2]}

- <<: *common
  case_name: Test_FusedTopkExperts_biased_groups_in_8_bits
  tiling_key: narrow
  input_desc:
    - {name: x, type: float16, shape: [2, 20], value_range: [-1, 1]}
    - {name: w1, type: int8, shape: [12, 14, 20], value_range: [-128, 128]}
    - {name: w2, type: int8, shape: [12, 20, 7], value_range: [-128, 128]}
    - {name: logits, type: float32, shape: [2, 12], value_range: [-2, 2]}
    - {name: w1_scale, type: float32, shape: [12, 14, 1], value_range: [0.002, 0.005]}
    - {name: w2_scale, type: float32, shape: [12, 1, 1], value_range: [0.002, 0.004]}
    - {name: w1_bias, type: float32, shape: [12, 14], value_range: [-1, 1]}
    - {name: w2_bias, type: float32, shape: [12, 20], value_range: [-0.5, 0.5]}
    - {name: correction_bias, type: float32, shape: [12], value_range: [-1, 1]}
  attr:
    topk: 3
    renormalize: true
    scoring_func: sigmoid
    num_expert_group: [4, 12]
    topk_group: 3
    routed_scaling_factor: 1.5
    activation: clamped_swiglu
    interleaved: true

- <<: *common
  case_name: Test_FusedTopkExperts_mapped_padded_and_identity_experts
  input_desc:
    - {name: x, type: bfloat16, shape: [[1, 32], [3, 32], [17, 32]], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [2, 32, 32], value_range: [-0.5, 0.5]}
    - {name: w2, type: bfloat16, shape: [2, 32, 16], value_range: [-0.4, 0.4]}
    - {name: logits, type: bfloat16, shape: [[1, 6], [3, 6], [17, 6]], value_range: [-2, 2], row_padding: 1}
    - {name: correction_bias, type: float32, shape: [6], value_range: [-0.1, 0.1]}
    - {name: expert_map, type: int32, value: [1, -1, 0, -1]}
    - {name: expert_scale, type: float32, shape: [6], value_range: [1, 3]}
    - {name: num_tokens, type: int32, value: [2]}
  attr: {topk: 3, identity_experts: 2, logit_cap: 1.5, weight_first: true}

- <<: *common
  case_name: Test_FusedTopkExperts_hashed
  tiling_key: narrow
  input_desc:
    - {name: x, type: bfloat16, shape: [3, 32], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [3, 32, 32], value_range: [-0.5, 0.5]}
    - {name: w2, type: bfloat16, shape: [3, 32, 16], value_range: [-0.4, 0.4]}
    - {name: logits, type: float32, shape: [3, 3], value_range: [-2, 2]}
    - {name: given_ids, type: [int32, int64], shape: [7, 2], value_range: [0, 3], column_major: true}
    - {name: token_ids, type: [int64, int32], value: [6, 0, 2]}
    - {name: padding, type: bool, value: [false, true, false]}
  attr: {topk: 2, scoring_func: sqrt_softplus, renormalize: true, activation: swiglu_limit, limit: 0.5}

- &refused
  case_name: Test_FusedTopkExperts_no_logits_for_identity_experts
  op: FusedTopkExperts
  input_desc:
    - {name: x, type: bfloat16, shape: [1, 8]}
    - {name: w1, type: bfloat16, shape: [4, 16, 8]}
    - {name: w2, type: bfloat16, shape: [4, 8, 8]}
    - {name: logits, type: float32, shape: [1, 4]}
    - {name: correction_bias, type: float32, shape: [4]}
  attr: {topk: 2, identity_experts: 1}
  expect: failed
  expect_message: "but must be Logit[T, R] = float32[1, 5]"

- <<: *refused
  case_name: Test_FusedTopkExperts_too_few_experts_in_a_group
  attr: {topk: 3, num_expert_group: 2, scoring_func: sigmoid}
  expect_message: topk is 3, but a token has 2 experts to choose from

- <<: *refused
  case_name: Test_FusedTopkExperts_no_groups
  attr: {topk: 1, num_expert_group: 0, scoring_func: sigmoid}
  expect_message: num_expert_group is 0, which does not divide 4 experts

# Packed weights have here the shapes that they have unpacked.
- <<: *common
  case_name: Test_FusedTopkExperts_packed_weights
  calc_input_func_file: goldens/packed.py
  input_desc:
    - {name: x, type: float16, shape: [[1, 64], [17, 64]], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [3, 64, 64]}
    - {name: w2, type: uint8, shape: [3, 64, 32]}
    - {name: logits, type: float32, shape: [[1, 3], [17, 3]], value_range: [-2, 2]}
  attr: {topk: 2, weight_format: nvfp4, weight_first: true}

- <<: *common
  case_name: Test_FusedTopkExperts_transposed_in_whole_boxes
  input_desc:
    - {name: x, type: bfloat16, shape: [5, 64], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [3, 128, 64], value_range: [-0.3, 0.3], transposed: true}
    - {name: w2, type: bfloat16, shape: [3, 64, 64], value_range: [-0.2, 0.2], transposed: true}
    - {name: logits, type: float32, shape: [5, 3], value_range: [-2, 2]}
  attr: {topk: 2}
