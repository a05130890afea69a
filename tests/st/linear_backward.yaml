- &common
  case_name: Test_LinearBackward_a_router
  op: LinearBackward
  calc_expect_func_file: goldens/training.py
  error_threshold: [0.01, 0]
  tiling_key: all
  input_desc:
    - {name: grad_y, type: [float32, float16], shape: [70, 72], value_range: [-0.2, 0.2], row_padding: 8}
    - {name: x, type: [bfloat16, float16], shape: [70, 136], value_range: [-1, 1]}
    - {name: w, type: [float32, float16], shape: [72, 136], value_range: [-1, 1], row_padding: 8}
  attr: {wants_x: true, wants_w: true, wants_bias: true}

- <<: *common
  case_name: Test_LinearBackward_odd_sizes_and_no_tokens
  tiling_key: narrow
  input_desc:
    - {name: grad_y, type: float32, shape: [[0, 5], [33, 5]], value_range: [-0.3, 0.3], offset: 1}
    - {name: x, type: bfloat16, shape: [[0, 75], [33, 75]], value_range: [-1, 1], row_padding: 2}
    - {name: w, type: bfloat16, shape: [5, 75], value_range: [-1, 1], offset: 1}
