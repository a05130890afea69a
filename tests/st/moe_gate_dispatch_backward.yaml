# Expert 0 is idle, so with padding no route has row 0, and token 1's is dropped.
- case_name: Test_MoeGateDispatchBackward_by_hand
  op: MoeGateDispatchBackward
  input_desc:
    - {name: gate_logits, type: float32, value: [[0, 1, 0], [0, 2, 0], [0, 0, inf]]}
    - {name: scatter_index, type: int32, value: [[1, 0, 2]]}
    - {name: expert_id, type: int32, value: [[1], [1], [2]]}
    - {name: grad_y, type: float32, value: [[5], [6], [7]]}
    - {name: grad_combine_weights, type: float32, value: [[2], [3], [4]]}
  attr: {use_pad: true}
  output_desc:
    - {name: grad_x, value: [[6], [0], [7]]}
    - {name: grad_gate_logits, value: [[0, 2, 0], [0, 0, 0], [0, 0, 0]]}

# Most routes are dropped, expert 0's among them.
- &common
  case_name: Test_MoeGateDispatchBackward_padded
  op: MoeGateDispatchBackward
  calc_input_func_file: goldens/routing_gradients.py:gate_dispatch_results
  calc_expect_func_file: goldens/routing_gradients.py
  params: {capacity: 4}
  input_desc:
    - {name: gate_logits, type: float32, shape: [37, 5], column_major: true}
    - {name: scatter_index, type: int32, shape: [2, 37]}
    - {name: expert_id, type: int32, shape: [37, 2]}
    - {name: grad_y, type: [float16, bfloat16, float32], shape: [[20, 520], [20, 7]]}
    - {name: grad_combine_weights, type: float32, shape: [37, 2]}
  attr: {use_pad: true}

# Most experts are idle.
- <<: *common
  case_name: Test_MoeGateDispatchBackward_packed
  params: {capacity: 1}
  input_desc:
    - {name: gate_logits, type: float32, shape: [[0, 70], [9, 70], [1100, 3]]}
    - {name: scatter_index, type: int32, shape: [[3, 0], [3, 9], [1, 1100]]}
    - {name: expert_id, type: int32, shape: [[0, 3], [9, 3], [1100, 1]]}
    - {name: grad_y, type: bfloat16, shape: [[0, 8], [27, 8], [1100, 1]], offset: 1}
    - {name: grad_combine_weights, type: float32, shape: [[0, 3], [9, 3], [1100, 1]]}
  attr: {use_pad: false}

- <<: *common
  case_name: Test_MoeGateDispatchBackward_one_of_the_two
  input_desc:
    - {name: gate_logits, type: float32, shape: [9, 3]}
    - {name: scatter_index, type: int32, shape: [2, 9]}
    - {name: expert_id, type: int32, shape: [9, 2]}
    - {name: grad_y, type: [UNDEFINED, float32], shape: [12, 5]}
    - {name: grad_combine_weights, type: [float32, UNDEFINED], shape: [9, 2]}
