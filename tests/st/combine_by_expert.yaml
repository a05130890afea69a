- case_name: Test_CombineByExpert_by_hand
  op: combine_by_expert
  input_desc:
    - {name: packed_x, type: float32, per_rank: [{value: [[[1], [2], [4]]]}, {value: [[[10], [20], [40]]]}]}
    - {name: slot_map, type: int32, per_rank: [{value: [[2, -1], [-1, 0]]}, {value: [[-1, 1], [0, 2]]}]}
    - name: token_slots
      type: int32
      per_rank: [{value: [[[0, 0], [1, 0]], [[-1, -1], [-1, -1]]]}, {value: [[[1, 0], [1, 0]], [[-1, -1], [0, 0]]]}]
    - {name: rank_counts, type: int32, value: [[1, 1], [1, 1]]}
    - {name: recv_topk_weights, type: float32, value: [[0.5, 0.25], [1, 2]]}
  output_desc:
    - {name: y, per_rank: [{value: [[7], [0]]}, {value: [[90], [2]]}]}
  tiling_key: all
  error_threshold: [0, 0]

# Some slots lie outside the 40 rows.
- case_name: Test_CombineByExpert_sums
  op: combine_by_expert
  calc_input_func_file: goldens/by_expert.py:random_handle
  calc_expect_func_file: goldens/by_expert.py
  rank_size: 4
  input_desc:
    - {name: packed_x, type: [float16, bfloat16, float32], shape: [4, 10, 520], value_range: [-1, 1]}
    - {name: slot_map, type: int32, shape: [36, 12], value_range: [-30, 50]}
    - {name: token_slots, type: int32, shape: [9, 12, 2]}
    - {name: rank_counts, type: int32, shape: [4, 4]}
    - {name: recv_topk_weights, type: [float32, UNDEFINED, float32], shape: [36, 12], value_range: [0, 0.25]}
  tiling_key: all

- case_name: Test_CombineByExpert_ragged_unaligned_in_lockstep
  op: combine_by_expert
  calc_input_func_file: goldens/by_expert.py:random_handle
  calc_expect_func_file: goldens/by_expert.py
  rank_size: 3
  phases: [announce, transfer, finish]
  input_desc:
    - {name: packed_x, type: bfloat16, shape: [3, 30, 13], value_range: [1, 2], row_padding: 2, offset: 1}
    - {name: slot_map, type: int32, shape: [71, 2], value_range: [-1, 90]}
    - {name: token_slots, type: int32, per_rank: [{shape: [70, 2, 2]}, {shape: [0, 2, 2]}, {shape: [1, 2, 2]}]}
    - {name: rank_counts, type: int32, shape: [3, 3]}
    - {name: recv_topk_weights, type: float32, shape: [71, 2], column_major: true}
  output_desc:
    - {name: y, row_padding: 4, offset: 3}
  tiling_key: all
  error_threshold: [0, 0]

- case_name: Test_CombineByExpert_too_few_rows
  op: combine_by_expert
  input_desc:
    - {name: packed_x, type: float32, shape: [1, 4, 8]}
    - {name: slot_map, type: int32, value: [[0]]}
    - {name: token_slots, type: int32, value: [[[0, 0]]]}
    - {name: rank_counts, type: int32, value: [[1, 0], [1, 0]]}
  expect: failed
  expect_message: slot_map has 1 rows on rank 0, but dispatch delivered 2
