- case_name: Test_FmoeG1u1A16_smoothed
  op: FmoeG1u1A16
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 32}
  tiling_key: [narrow, medium]
  error_threshold: [0.01, 0]
  attr: {topk: 2, shuffled: true}
  input_desc:
    - {name: input, type: bfloat16, shape: [9, 96], value_range: [-1, 1]}
    - {name: gate, type: [int8, float8_e4m3fn], shape: [3, 320, 96], value_range: [-127, 127]}
    - {name: down, type: [int8, float8_e4m3fn], shape: [3, 96, 160], value_range: [-127, 127]}
    - {name: fc1_scale, type: float32, shape: [3, 320], value_range: [0.001, 0.004]}
    - {name: fc2_scale, type: float32, shape: [3, 96], value_range: [0.0005, 0.002]}
    - {name: fc1_smooth_scale, type: float32, shape: [3, 96], value_range: [0.5, 1.5]}
    - {name: fc2_smooth_scale, type: float32, shape: [3, 160], value_range: [0.5, 1.5]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}

- case_name: Test_FmoeG1u1A16_on_hopper
  op: FmoeG1u1A16
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 32}
  tiling_key: [hopper_narrow, hopper_wide]
  error_threshold: [0.01, 0]
  attr: {topk: 2, shuffled: [false, true]}
  input_desc:
    - {name: input, type: bfloat16, shape: [9, 96], value_range: [-1, 1]}
    - {name: gate, type: int8, shape: [3, 320, 96], value_range: [-127, 127]}
    - {name: down, type: int8, shape: [3, 96, 160], value_range: [-127, 127]}
    - {name: fc1_scale, type: float32, shape: [3, 320], value_range: [0.001, 0.004]}
    - {name: fc2_scale, type: float32, shape: [3, 96], value_range: [0.0005, 0.002]}
    - {name: fc1_smooth_scale, type: float32, shape: [3, 96], value_range: [0.5, 1.5]}
    - {name: fc2_smooth_scale, type: float32, shape: [3, 160], value_range: [0.5, 1.5]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}
