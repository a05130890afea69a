- &common
  case_name: Test_ExpertsWeightGradient_by_ids
  op: ExpertsWeightGradient
  calc_expect_func_file: goldens/training.py
  error_threshold: [0.004, 0]
  tiling_key: all
  input_desc:
    - {name: grad_out, type: [bfloat16, float16], shape: [50, 3, 136], value_range: [-1, 1], row_padding: 8}
    - {name: x, type: [bfloat16, float16], shape: [50, 1, 24], value_range: [-1, 1]}
    - {name: topk_ids, type: [int32, int64], shape: [50, 3], value_range: [-0.2, 4.2]}
    - {name: expert_map, type: int32, value: [2, 0, 0, 3]}
  attr: {num_experts: 3}

- <<: *common
  case_name: Test_ExpertsWeightGradient_by_counts_into_float32
  error_threshold: [0.00001, 0]
  input_desc:
    - {name: grad_out, type: bfloat16, shape: [[3, 9, 8], [1, 20, 8], [1, 0, 8]], value_range: [-1, 1]}
    - {name: x, type: bfloat16, shape: [[3, 9, 264], [1, 20, 264], [1, 0, 264]], value_range: [-1, 1], offset: 1}
    - {name: count, type: int32, value: [7, 0, 11]}
    - {name: into, type: float32, shape: [3, 8, 264], value_range: [-1, 1], offset: 1}

- <<: *common
  case_name: Test_ExpertsWeightGradient_odd_sizes
  input_desc:
    - {name: grad_out, type: float16, shape: [2, 5, 3], value_range: [-1, 1]}
    - {name: x, type: float16, shape: [2, 5, 13], value_range: [-1, 1]}
    - {name: count, type: int32, value: [4, 9]}
  attr: {num_experts: 2}

- <<: *common
  case_name: Test_ExpertsWeightGradient_needs_routes
  tiling_key: wide
  input_desc:
    - {name: grad_out, type: bfloat16, shape: [1, 4, 8]}
    - {name: x, type: bfloat16, shape: [1, 4, 8]}
  expect: failed
  expect_message: it needs topk_ids or count
