- case_name: Test_RmsNorm_rows
  op: RmsNorm
  calc_expect_func_file: goldens/layer.py
  input_desc:
    - {name: x, type: [bfloat16, float16], shape: [[0, 7], [9, 7], [2, 1100]], value_range: [-3, 3], row_padding: 1}
    - {name: scale, type: [float32, bfloat16], shape: [[7], [7], [1100]], value_range: [-2, 2]}
  attr: {epsilon: 0.25, factor: 0.3}

- case_name: Test_RmsNorm_negative_epsilon
  op: RmsNorm
  input_desc:
    - {name: x, type: bfloat16, shape: [2, 4]}
    - {name: scale, type: float16, shape: [4]}
  attr: {epsilon: -1.0}
  expect: failed
  expect_message: epsilon is -1
