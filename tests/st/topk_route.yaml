- case_name: Test_TopkRoute_by_hand
  op: TopkRoute
  input_desc:
    - {name: logits, type: [float32, float16, bfloat16], value: [[9, 100, 25, 36], [1, 2, 3, 4]]}
    - {name: correction_bias, type: float32, value: [0, -9, 2, 0]}
    - {name: expert_scale, type: float32, value: [1, 1, 1, 0.5]}
    - {name: padding, type: bool, value: [false, true]}
  attr: {topk: 2, scoring_func: sqrt_softplus, routed_scaling_factor: 2.0, id_dtype: [int32, int64]}
  output_desc:
    - {name: topk_weights, value: [[10, 6], [0, 0]]}
    - {name: topk_ids, value: [[2, 3], [-1, -1]]}

# Each count of experts and groups takes another way through the selection.
- &common
  case_name: Test_TopkRoute_biased
  op: TopkRoute
  calc_expect_func_file: goldens/routers.py
  input_desc:
    - {name: logits, type: float32, shape: [[5, 24], [3, 300]], value_range: [-4, 4], row_padding: 1}
    - {name: correction_bias, type: float32, shape: [[24], [300]], value_range: [-0.2, 0.2]}
  attr:
    topk: 4
    scoring_func: [softmax, sigmoid, sqrt_softplus]
    bias_on_logits: [false, true]
    logit_cap: [0.0, 2.5]

- <<: *common
  case_name: Test_TopkRoute_groups
  input_desc:
    - {name: logits, type: float32, shape: [7, 48], value_range: [-2, 2]}
  attr: {topk: 5, num_expert_group: [4, 12], topk_group: 2, group_best: [0, 2], renormalize: [false, true]}

- <<: *common
  case_name: Test_TopkRoute_biased_groups_in_16_bits
  input_desc:
    - {name: logits, type: [float16, bfloat16], shape: [7, 48], value_range: [-2, 2], offset: 1}
    - {name: correction_bias, type: [bfloat16, float16], shape: [48], value_range: [-0.2, 0.2]}
    - {name: expert_scale, type: [float16, bfloat16], shape: [48], value_range: [0.5, 2]}
  attr: {topk: 5, num_expert_group: 4, topk_group: 2, group_best: [0, 1], scoring_func: sigmoid, renormalize: true}

- <<: *common
  case_name: Test_TopkRoute_most_experts
  input_desc:
    - {name: logits, type: float32, shape: [[0, 8192], [2, 8192]], value_range: [-8, 8]}
  attr: {topk: 32, id_dtype: int64}

- <<: *common
  case_name: Test_TopkRoute_not_finite
  input_desc:
    - {name: logits, type: float32, value: [[nan, 1, -inf, 0], [nan, nan, nan, nan], [inf, 2, inf, nan]]}
    - {name: correction_bias, type: float32, value: [0.3, 0.2, 0.1, 0]}
  attr: {topk: 4, scoring_func: [softmax, sigmoid, sqrt_softplus], renormalize: [false, true]}

- <<: *common
  case_name: Test_TopkRoute_replayed
  input_desc:
    - {name: logits, type: float32, shape: [9, 6], value_range: [-4, 4]}
    - {name: given_ids, type: [int32, int64], shape: [9, 3], value_range: [-1, 8], row_padding: 2}
  attr: {topk: 3, scoring_func: [softmax, sqrt_softplus], renormalize: [false, true]}

- <<: *common
  case_name: Test_TopkRoute_hashed
  input_desc:
    - {name: logits, type: bfloat16, shape: [5, 6], value_range: [-4, 4]}
    - {name: given_ids, type: int64, value: [[5, 0], [1, 4294967298], [3, 3]]}
    - {name: token_ids, type: [int32, int64], value: [2, 0, 3, -1, 1]}
  attr: {topk: 2, scoring_func: sqrt_softplus, renormalize: true}

- <<: *common
  case_name: Test_TopkRoute_counted
  input_desc:
    - {name: logits, type: float32, shape: [5, 6], value_range: [-4, 4]}
    - {name: padding, type: bool, value: [false, true, false, false, false]}
    - {name: num_tokens, type: int32, value: [3]}
  attr: {topk: 2}

- &refused
  case_name: Test_TopkRoute_no_bias_for_the_logits
  op: TopkRoute
  input_desc: [&logits {name: logits, type: float32, shape: [2, 4]}]
  attr: {topk: 2, bias_on_logits: true}
  expect: failed
  expect_message: bias_on_logits needs a correction_bias

- <<: *refused
  case_name: Test_TopkRoute_negative_cap
  attr: {topk: 2, logit_cap: -1.0}
  expect_message: logit_cap is -1, but must be a positive float32

- <<: *refused
  case_name: Test_TopkRoute_too_few_given_rows
  input_desc: [*logits, {name: given_ids, type: int32, shape: [1, 2]}]
  attr: {topk: 2}
  expect_message: given_ids has 1 rows, but there are 2 tokens

- <<: *refused
  case_name: Test_TopkRoute_given_and_biased
  input_desc:
    - *logits
    - {name: correction_bias, type: float32, shape: [4]}
    - {name: given_ids, type: int32, shape: [2, 2]}
  attr: {topk: 2}
  expect_message: there can be no correction_bias
