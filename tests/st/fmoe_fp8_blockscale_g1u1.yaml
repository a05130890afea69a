- case_name: Test_FmoeFp8BlockscaleG1u1_blocks
  op: FmoeFp8BlockscaleG1u1
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 32}
  tiling_key: all
  error_threshold: [0.01, 0]
  attr: {topk: 2, shuffled: true}
  input_desc:
    - {name: input, type: float8_e4m3fnuz, shape: [9, 160], value_range: [-127, 127]}
    - {name: gate, type: float8_e4m3fnuz, shape: [3, 512, 160], value_range: [-127, 127]}
    - {name: down, type: float8_e4m3fnuz, shape: [3, 160, 256], value_range: [-127, 127]}
    - {name: input_scale, type: float32, shape: [2, 9], value_range: [0.004, 0.012]}
    - {name: fc1_scale, type: float32, shape: [3, 4, 2], value_range: [0.001, 0.003]}
    - {name: fc2_scale, type: float32, shape: [3, 2, 2], value_range: [0.0005, 0.0015]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}

# wgmma sums fp8 with fewer bits than float32, so on a card some of h rounds the other way. There
# a Python test holds these keys to a limit for each row, and to fused_experts' bits.
- &hopper
  case_name: Test_FmoeFp8BlockscaleG1u1_on_hopper
  op: FmoeFp8BlockscaleG1u1
  calc_input_func_file: goldens/fmoe.py:make_lists
  calc_expect_func_file: goldens/fmoe.py:fmoe
  params: {tokens: 9, num_experts: 3, block: 32}
  tiling_key: [hopper_narrow, hopper_wide]
  platforms: [cpu]
  error_threshold: [0.01, 0]
  attr: {topk: 2, shuffled: [false, true]}
  input_desc:
    - {name: input, type: float8_e4m3fn, shape: [9, 160], value_range: [-127, 127]}
    - {name: gate, type: float8_e4m3fn, shape: [3, 512, 160], value_range: [-127, 127]}
    - {name: down, type: float8_e4m3fn, shape: [3, 160, 256], value_range: [-127, 127]}
    - {name: input_scale, type: float32, shape: [2, 9], value_range: [0.004, 0.012]}
    - {name: fc1_scale, type: float32, shape: [3, 4, 2], value_range: [0.001, 0.003]}
    - {name: fc2_scale, type: float32, shape: [3, 2, 2], value_range: [0.0005, 0.0015]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}

# Here both GEMMs' sums are small integers, which wgmma has exactly.
- <<: *hopper
  case_name: Test_FmoeFp8BlockscaleG1u1_exact_sums_on_hopper
  platforms: [cpu, cuda]
  input_desc:
    - {name: input, type: float8_e4m3fn, shape: [9, 160], value_range: [1, 1]}
    - {name: gate, type: float8_e4m3fn, shape: [3, 512, 160], value_range: [8, 15]}
    - {name: down, type: float8_e4m3fn, shape: [3, 160, 256], value_range: [1, 1]}
    - {name: input_scale, type: float32, shape: [2, 9], value_range: [0.2, 0.6]}
    - {name: fc1_scale, type: float32, shape: [3, 4, 2], value_range: [0.001, 0.003]}
    - {name: fc2_scale, type: float32, shape: [3, 2, 2], value_range: [0.0005, 0.0015]}
    - {name: sorted_token_ids, type: int32, value: [0]}
    - {name: sorted_expert_ids, type: int32, value: [0]}
    - {name: num_valid_ids, type: int32, value: [0]}
    - {name: sorted_weights, type: float32, value: [0]}
