# Counts that are negative, or past the rows that there are, are held to those.
- &common
  case_name: Test_FusedExpertsByExpertBackward_every_key
  op: FusedExpertsByExpertBackward
  calc_expect_func_file: goldens/training.py
  error_threshold: [0.02, 0]
  tiling_key: all
  input_desc:
    - {name: grad_y, type: bfloat16, shape: [2, 6, 64], value_range: [-1, 1], row_padding: 8}
    - {name: x, type: bfloat16, shape: [2, 6, 64], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [2, 64, 64], value_range: [-0.3, 0.3], transposed: true}
    - {name: w2, type: bfloat16, shape: [2, 64, 64], value_range: [-0.2, 0.2]}
    - {name: count, type: int32, value: [0, 5]}
  attr: {wants_x: true, wants_w1: true, wants_w2: true}

- <<: *common
  case_name: Test_FusedExpertsByExpertBackward_padded_and_packed_with_weights
  tiling_key: narrow
  input_desc:
    - {name: grad_y, type: float16, shape: [[4, 20, 40], [1, 70, 40], [1, 30, 40], [1, 0, 40]], value_range: [-1, 1]}
    - {name: x, type: float16, shape: [[4, 20, 40], [1, 70, 40], [1, 30, 40], [1, 0, 40]], value_range: [-1, 1], offset: 1}
    - {name: w1, type: float16, shape: [4, 42, 40], value_range: [-0.5, 0.5]}
    - {name: w2, type: float16, shape: [4, 40, 21], value_range: [-0.3, 0.3]}
    - {name: count, type: int32, value: [17, 0, -3, 33]}
    - {name: row_weights, type: float32, shape: [[4, 20], [1, 70], [1, 30], [1, 0]], value_range: [-1, 1]}
    - {name: w2_bias, type: float32, shape: [4, 40]}
  attr: {wants_x: true, wants_w1: true, wants_w2: true, wants_row_weights: true, wants_w2_bias: true}
