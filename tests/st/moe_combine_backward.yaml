- case_name: Test_MoeCombineBackward_by_hand
  op: MoeCombineBackward
  input_desc:
    - {name: grad_y, type: [float16, bfloat16, float32], value: [[1, 2], [10, 20]]}
    - {name: combine_weights, type: [float16, bfloat16, float32], value: [[2, 0], [0.5, 9]]}
    - {name: scatter_index, type: int32, value: [[1, 0], [1, 3]]}
    - {name: x, type: [float16, bfloat16, float32], value: [[1, 1], [3, 0], [7, 7]]}
  attr: {rows: 3, wants_x: true, wants_combine_weights: true}
  output_desc:
    - {name: grad_x, value: [[0, 0], [7, 14], [0, 0]]}
    - {name: grad_combine_weights, value: [[3, 3], [30, 0]]}

# Rows have no reader, one, or several.
- &common
  case_name: Test_MoeCombineBackward_random
  op: MoeCombineBackward
  calc_expect_func_file: goldens/routing_gradients.py
  input_desc:
    - {name: grad_y, type: [float16, bfloat16, float32], shape: [[25, 520], [25, 13]]}
    - {name: combine_weights, type: float32, shape: [25, 3]}
    - {name: scatter_index, type: int64, shape: [25, 3], value_range: [-2, 62], column_major: true}
    - {name: x, type: [float16, bfloat16, float32], shape: [[60, 520], [60, 13]]}
  attr: {rows: 60, wants_x: true, wants_combine_weights: true}

# More routes read a row than a wave has lanes.
- <<: *common
  case_name: Test_MoeCombineBackward_unaligned_rows_alone
  input_desc:
    - {name: grad_y, type: bfloat16, shape: [[0, 64], [90, 64]], offset: 1}
    - {name: combine_weights, type: bfloat16, shape: [[0, 2], [90, 2]]}
    - {name: scatter_index, type: int32, shape: [[0, 2], [90, 2]], value_range: [0, 2]}
  attr: {rows: 3, wants_x: true}
  output_desc: [{name: grad_x, row_padding: 5}]

- case_name: Test_MoeCombineBackward_no_x
  op: MoeCombineBackward
  input_desc:
    - {name: grad_y, type: float32, shape: [2, 4]}
    - {name: combine_weights, type: float32, shape: [2, 2]}
    - {name: scatter_index, type: int32, shape: [2, 2]}
  attr: {rows: 3, wants_combine_weights: true}
  expect: failed
  expect_message: wants_combine_weights needs x
