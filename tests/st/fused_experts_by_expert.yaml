# Counts that are negative, or past the rows that there are, are held to those.
- &common
  case_name: Test_FusedExpertsByExpert_padded_and_packed
  op: FusedExpertsByExpert
  calc_expect_func_file: goldens/experts.py
  error_threshold: [0.01, 0]
  tiling_key: all
  input_desc:
    - {name: x, type: bfloat16, shape: [[5, 20, 40], [1, 70, 40], [1, 0, 40]], value_range: [-1, 1], row_padding: 8}
    - {name: w1, type: bfloat16, shape: [5, 48, 40], value_range: [-0.5, 0.5]}
    - {name: w2, type: bfloat16, shape: [5, 40, 24], value_range: [-0.3, 0.3]}
    - {name: count, type: int32, value: [17, 0, -3, 33, 2147483647]}
    - {name: w2_bias, type: float32, shape: [5, 40]}
  output_desc: [{name: y, row_padding: 3}]

- <<: *common
  case_name: Test_FusedExpertsByExpert_tall_tiles
  tiling_key: hopper_tall
  input_desc:
    - {name: x, type: bfloat16, shape: [[2, 170, 32], [1, 200, 32]], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [2, 64, 32], value_range: [-0.5, 0.5]}
    - {name: w2, type: bfloat16, shape: [2, 32, 32], value_range: [-0.3, 0.3]}
    - {name: count, type: int32, value: [17, 165]}
  attr: {interleaved: [false, true]}

- <<: *common
  case_name: Test_FusedExpertsByExpert_more_experts_than_lanes
  tiling_key: narrow
  input_desc:
    - {name: x, type: float16, shape: [[70, 2, 8], [1, 60, 8]], value_range: [-1, 1]}
    - {name: w1, type: float16, shape: [70, 8, 8], value_range: [-1, 1]}
    - {name: w2, type: float16, shape: [70, 8, 8], value_range: [-1, 1]}
    - {name: count, type: int32, shape: [70], value_range: [0, 2]}

- <<: *common
  case_name: Test_FusedExpertsByExpert_8_bits
  tiling_key: [narrow, medium]
  input_desc:
    - {name: x, type: [float8_e4m3fn, int8, bfloat16], shape: [[2, 9, 256]], value_range: [-100, 100]}
    - {name: w1, type: [float8_e4m3fn, int8, int8], shape: [2, 256, 256], value_range: [-100, 100]}
    - {name: w2, type: [float8_e4m3fn, int8, int8], shape: [2, 256, 128], value_range: [-100, 100]}
    - {name: count, type: int32, value: [3, 8]}
    - {name: w1_scale, type: float32, shape: [2, 2, 2], value_range: [0.00001, 0.00003]}
    - {name: w2_scale, type: float32, shape: [2, 256, 1], value_range: [0.001, 0.002]}
    - {name: x_scale, type: [float32, float32, UNDEFINED], shape: [2, 9, 2], value_range: [0.5, 1.5]}

# Packed weights have here the shapes that they have unpacked.
- <<: *common
  case_name: Test_FusedExpertsByExpert_packed_weights
  calc_input_func_file: goldens/packed.py
  input_desc:
    - {name: x, type: bfloat16, shape: [[3, 20, 96], [1, 30, 96]], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [3, 320, 96]}
    - {name: w2, type: uint8, shape: [3, 96, 160]}
    - {name: count, type: int32, value: [17, 0, 33]}
  attr: {weight_format: uint4, group_size: 64}

- <<: *common
  case_name: Test_FusedExpertsByExpert_transposed_in_whole_boxes
  input_desc:
    - {name: x, type: bfloat16, shape: [1, 6, 64], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [3, 128, 64], value_range: [-0.3, 0.3], transposed: true}
    - {name: w2, type: bfloat16, shape: [3, 64, 64], value_range: [-0.2, 0.2], transposed: true}
    - {name: count, type: int32, value: [2, 0, 3]}

- <<: *common
  case_name: Test_FusedExpertsByExpert_a_weight_for_each_row
  calc_input_func_file: goldens/packed.py
  input_desc:
    - {name: x, type: bfloat16, shape: [1, 12, 64], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [2, 64, 64]}
    - {name: w2, type: uint8, shape: [2, 64, 32]}
    - {name: count, type: int32, value: [7, 3]}
    - {name: w2_bias, type: float32, shape: [2, 64]}
    - {name: row_weights, type: bfloat16, shape: [1, 12], value_range: [-1, 1]}
  attr: {weight_format: mxfp4}
