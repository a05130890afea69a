- case_name: Test_DispatchByExpert_rows
  op: dispatch_by_expert
  calc_expect_func_file: goldens/by_expert.py
  rank_size: 4
  input_desc:
    - {name: x, type: [bfloat16, float32], shape: [33, 520], value_range: [-4, 4]}
    - {name: topk_ids, type: [int64, int32], shape: [33, 6], value_range: [-1, 30]}
    - {name: topk_weights, type: [float32, UNDEFINED], shape: [33, 6]}
  attr: {num_experts: 30, layout: [padded, packed]}
  tiling_key: all
  error_threshold: [0, 0]

- case_name: Test_DispatchByExpert_scales
  op: dispatch_by_expert
  calc_expect_func_file: goldens/by_expert.py
  phases: [send, receive]
  input_desc:
    - {name: x, type: [float8_e4m3fn, int8], shape: [20, 256], value_range: [-128, 128]}
    - {name: topk_ids, type: int32, shape: [20, 2], data_distribute: distinct, value_range: [0, 8]}
    - {name: scales, type: [float32, int32], shape: [20, 2], value_range: [1, 999], column_major: true}
  attr: {num_experts: 8, transpose_scales: [false, true]}
  error_threshold: [0, 0]

# The last rank has no expert.
- case_name: Test_DispatchByExpert_ragged_unaligned_in_lockstep
  op: dispatch_by_expert
  calc_expect_func_file: goldens/by_expert.py
  rank_size: 3
  phases: [announce, transfer, finish]
  input_desc:
    - name: x
      type: float16
      row_padding: 2
      offset: 1
      per_rank: [{shape: [530, 7]}, {shape: [0, 7]}, {shape: [1, 7]}]
    - name: topk_ids
      type: int64
      value_range: [-1, 4]
      row_padding: 1
      per_rank: [{shape: [530, 17]}, {shape: [0, 17]}, {shape: [1, 17]}]
  attr: {num_experts: 4, layout: packed, capacity: 4000}
  tiling_key: all
  error_threshold: [0, 0]

- case_name: Test_DispatchByExpert_4096_experts
  op: dispatch_by_expert
  calc_expect_func_file: goldens/by_expert.py
  input_desc:
    - {name: x, type: float32, shape: [3, 4]}
    - {name: topk_ids, type: int32, value: [[4095, 0], [2048, 2047], [4095, 4095]]}
  attr: {num_experts: 4096, layout: packed}
  error_threshold: [0, 0]

- case_name: Test_DispatchByExpert_over_capacity
  op: dispatch_by_expert
  input_desc:
    - {name: x, type: bfloat16, shape: [3, 16]}
    - {name: topk_ids, type: int32, value: [[0], [0], [0]]}
  attr: {num_experts: 4, capacity: 4}
  expect: failed
  expect_message: local expert 0 of rank 0 received 6 routes, but has room for 4

- case_name: Test_DispatchByExpert_id_out_of_range
  op: dispatch_by_expert
  input_desc:
    - {name: x, type: bfloat16, shape: [2, 16]}
    - {name: topk_ids, type: int32, per_rank: [{value: [[0], [3]]}, {value: [[1], [4]]}]}
  attr: {num_experts: 4}
  expect: failed
  expect_message: token 1 of rank 1 has expert id 4, outside -1 to 3
