- case_name: Test_MoeSumBackward
  op: MoeSumBackward
  calc_expect_func_file: goldens/routing_gradients.py
  input_desc:
    - {name: grad_output, type: [bfloat16, float32], shape: [[0, 8], [5, 7], [3, 2056]]}
  attr: {topk: [1, 3]}
  error_threshold: [0, 0]

- case_name: Test_MoeSumBackward_unaligned
  op: MoeSumBackward
  calc_expect_func_file: goldens/routing_gradients.py
  input_desc:
    - {name: grad_output, type: float16, shape: [6, 64], offset: 1, row_padding: 3}
  attr: {topk: 2}
  error_threshold: [0, 0]
