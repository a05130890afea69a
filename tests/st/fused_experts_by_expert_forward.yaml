- &common
  case_name: Test_FusedExpertsByExpertForward_16_bits
  op: FusedExpertsByExpertForward
  calc_expect_func_file: goldens/training.py
  error_threshold: [0.01, 0]
  tiling_key: all
  input_desc:
    - {name: x, type: float16, shape: [2, 5, 64], value_range: [-1, 1]}
    - {name: w1, type: float16, shape: [2, 128, 64], value_range: [-0.3, 0.3]}
    - {name: w2, type: float16, shape: [2, 64, 64], value_range: [-0.2, 0.2], transposed: true}
    - {name: count, type: int32, value: [2, 5]}
    - {name: row_weights, type: float32, shape: [2, 5], value_range: [-1, 1], column_major: true}

# Packed weights have here the shapes that they have unpacked.
- <<: *common
  case_name: Test_FusedExpertsByExpertForward_packed_weights_save_nothing
  calc_input_func_file: goldens/packed.py
  input_desc:
    - {name: x, type: bfloat16, shape: [1, 5, 64], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [2, 64, 64]}
    - {name: w2, type: uint8, shape: [2, 64, 32]}
    - {name: count, type: int32, value: [1, 3]}
  attr: {weight_format: int4}
