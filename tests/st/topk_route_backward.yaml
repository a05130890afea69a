- case_name: Test_TopkRouteBackward_by_hand
  op: TopkRouteBackward
  input_desc:
    - {name: grad_topk_weights, type: float32, value: [[4, 8], [1, nan], [1, 1]]}
    - {name: logits, type: [float32, float16, bfloat16], value: [[0, 5, 0], [0, nan, 7], [inf, nan, -inf]]}
    - {name: topk_ids, type: [int32, int64, int32], value: [[2, 0], [0, -1], [0, 1]]}
  attr: {scoring_func: sigmoid, routed_scaling_factor: 2.0}
  output_desc:
    - {name: grad_logits, value: [[4, 0, 2], [0.5, 0, 0], [0, 0, 0]]}

- case_name: Test_TopkRouteBackward_not_finite
  op: TopkRouteBackward
  input_desc:
    - {name: grad_topk_weights, type: float32, value: [[4, 8], [1, 2], [1, 3]]}
    - {name: logits, type: float32, value: [[0, nan, 0], [nan, nan, nan], [inf, -inf, 1]]}
    - {name: topk_ids, type: int32, value: [[2, 0], [0, 1], [0, 2]]}
  attr: {renormalize: [false, true]}
  output_desc:
    - {name: grad_logits, value: [[1, 0, -1], [0, 0, 0], [0, 0, 0]]}

# Ids repeat, and some are out of range.
- &common
  case_name: Test_TopkRouteBackward_options
  op: TopkRouteBackward
  calc_expect_func_file: goldens/routing_gradients.py
  input_desc:
    - {name: grad_topk_weights, type: float32, shape: [9, 4], value_range: [-1, 1], column_major: true}
    - {name: logits, type: float32, shape: [9, 7], value_range: [-4, 4], row_padding: 1}
    - {name: topk_ids, type: int64, shape: [9, 4], value_range: [-2, 9], row_padding: 2}
  attr:
    scoring_func: [softmax, sigmoid, sqrt_softplus]
    renormalize: [false, true]
    logit_cap: [0.0, 2.5]
    routed_scaling_factor: 1.5

- <<: *common
  case_name: Test_TopkRouteBackward_scaled_in_16_bits
  input_desc:
    - {name: grad_topk_weights, type: float32, shape: [23, 3], value_range: [-1, 1]}
    - {name: logits, type: [float16, bfloat16], shape: [23, 70], value_range: [-2, 2], offset: 1}
    - {name: topk_ids, type: int32, shape: [23, 3], value_range: [-1, 70]}
    - {name: expert_scale, type: [bfloat16, float32], shape: [70], value_range: [0.5, 2]}
  attr: {renormalize: [false, true], wants_expert_scale: true}
  output_desc: [{name: grad_logits, row_padding: 3}]

- <<: *common
  case_name: Test_TopkRouteBackward_most_and_no_tokens
  input_desc:
    - {name: grad_topk_weights, type: float32, shape: [[0, 32], [2, 32]], value_range: [-1, 1]}
    - {name: logits, type: float32, shape: [[0, 300], [2, 300]], value_range: [-30, 30]}
    - {name: topk_ids, type: int32, shape: [[0, 32], [2, 32]], value_range: [0, 300]}
    - {name: expert_scale, type: float32, shape: [300]}
  attr: {scoring_func: [softmax, sqrt_softplus], wants_expert_scale: true}

- case_name: Test_TopkRouteBackward_no_scale
  op: TopkRouteBackward
  input_desc:
    - {name: grad_topk_weights, type: float32, shape: [2, 2]}
    - {name: logits, type: float32, shape: [2, 4]}
    - {name: topk_ids, type: int32, shape: [2, 2]}
  attr: {wants_expert_scale: true}
  expect: failed
  expect_message: wants_expert_scale needs an expert_scale
