- case_name: Test_Fmoe_shuffled
  op: Fmoe
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 32}
  tiling_key: all
  error_threshold: [0.01, 0]
  attr: {topk: 2, shuffled: true}
  input_desc:
    - {name: input, type: [bfloat16, float16], shape: [9, 96], value_range: [-1, 1]}
    - {name: gate, type: [bfloat16, float16], shape: [3, 160, 96], value_range: [-0.3, 0.3]}
    - {name: down, type: [bfloat16, float16], shape: [3, 96, 160], value_range: [-0.2, 0.2]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}

- case_name: Test_Fmoe_odd_sizes
  op: Fmoe
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 5}
  tiling_key: all
  error_threshold: [0.01, 0]
  attr: {topk: 2, block_size: 5, activation: silu}
  input_desc:
    - {name: input, type: bfloat16, shape: [9, 7], value_range: [-1, 1]}
    - {name: gate, type: bfloat16, shape: [3, 5, 7], value_range: [-1, 1]}
    - {name: down, type: bfloat16, shape: [3, 7, 5], value_range: [-1, 1]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}

- case_name: Test_Fmoe_on_hopper
  op: Fmoe
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 32}
  tiling_key: [hopper_narrow, hopper_wide]
  error_threshold: [0.01, 0]
  attr: {topk: 2, shuffled: [false, true]}
  input_desc:
    - {name: input, type: [bfloat16, float16], shape: [9, 96], value_range: [-1, 1]}
    - {name: gate, type: [bfloat16, float16], shape: [3, 160, 96], value_range: [-0.3, 0.3]}
    - {name: down, type: [bfloat16, float16], shape: [3, 96, 160], value_range: [-0.2, 0.2]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}
