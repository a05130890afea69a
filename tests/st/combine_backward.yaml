- case_name: Test_CombineBackward_by_hand
  op: CombineBackward
  input_desc:
    - {name: grad_y, type: float32, per_rank: [{value: [[1], [2]]}, {value: [[10], [20]]}]}
    - name: token_slots
      type: int32
      per_rank: [{value: [[[0, 0], [1, 0]], [[-1, -1], [-1, -1]]]}, {value: [[[1, 0], [1, 0]], [[-1, -1], [0, 0]]]}]
    - {name: rank_counts, type: int32, value: [[1, 1], [1, 1]]}
  attr: {rows: 3}
  output_desc: [{name: grad_x, per_rank: [{value: [[1], [20], [0]]}, {value: [[1], [10], [0]]}]}]

# 40 rows are more than any dispatch of the group can deliver.
- case_name: Test_CombineBackward_ragged
  op: CombineBackward
  calc_input_func_file: goldens/exchange.py:combine_handle
  calc_expect_func_file: goldens/exchange.py
  rank_size: 3
  group: {max_tokens: 9}
  input_desc:
    - {name: grad_y, type: [bfloat16, float16], row_padding: 2, per_rank: [{shape: [9, 13]}, {shape: [0, 13]}, {shape: [2, 13]}]}
    - {name: token_slots, type: int32, per_rank: [{shape: [9, 2, 2]}, {shape: [0, 2, 2]}, {shape: [2, 2, 2]}]}
    - {name: rank_counts, type: int32, shape: [3, 3]}
  attr: {rows: [11, 40]}
  error_threshold: [0, 0]

- case_name: Test_CombineBackward_one_rank
  op: CombineBackward
  calc_input_func_file: goldens/exchange.py:combine_handle
  calc_expect_func_file: goldens/exchange.py
  rank_size: 1
  input_desc:
    - {name: grad_y, type: bfloat16, shape: [6, 520]}
    - {name: token_slots, type: int32, shape: [6, 2, 2]}
    - {name: rank_counts, type: int32, shape: [1, 1]}
  attr: {rows: 7}
  error_threshold: [0, 0]
