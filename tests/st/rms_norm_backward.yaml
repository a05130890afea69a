- &common
  case_name: Test_RmsNormBackward
  op: RmsNormBackward
  calc_expect_func_file: goldens/routing_gradients.py
  input_desc:
    - {name: grad_y, type: [float16, bfloat16], shape: [[0, 8], [37, 13], [3, 260]], value_range: [-1, 1], row_padding: 1}
    - {name: x, type: [float16, bfloat16], shape: [[0, 8], [37, 13], [3, 260]], value_range: [-2, 2], offset: 1}
    - {name: scale, type: [float32, bfloat16], shape: [[8], [13], [260]]}
  attr: {epsilon: 0.25, factor: 0.5, wants_x: true, wants_scale: true}

- <<: *common
  case_name: Test_RmsNormBackward_scale_alone
  input_desc:
    - {name: grad_y, type: bfloat16, shape: [5, 7]}
    - {name: x, type: bfloat16, shape: [5, 7]}
    - {name: scale, type: float16, shape: [7]}
  attr: {wants_scale: true}
