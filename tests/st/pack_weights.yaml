# Rows of 352 columns end in half a record, and in a short group.
- &common
  case_name: Test_PackWeights_mxfp4
  op: PackWeights
  calc_expect_func_file: goldens/packed.py
  input_desc:
    - {name: codes, type: uint8, shape: [[2, 64, 176], [1, 32, 32], [0, 32, 16]], value_range: [0, 256]}
    - {name: scales, type: uint8, shape: [[2, 64, 11], [1, 32, 2], [0, 32, 1]], value_range: [0, 255]}
  attr: {weight_format: mxfp4, group_size: [0, 32]}

- <<: *common
  case_name: Test_PackWeights_nvfp4_unaligned
  input_desc:
    - {name: codes, type: uint8, shape: [3, 32, 176], value_range: [0, 256], offset: 3}
    - {name: scales, type: float8_e4m3fn, shape: [3, 32, 22], value_range: [-448, 448], offset: 1}
    - {name: row_scale, type: float32, shape: [3, 32], offset: 1}
  output_desc: [{name: packed, offset: 5}]
  attr: {weight_format: nvfp4}

- <<: *common
  case_name: Test_PackWeights_int4
  input_desc:
    - {name: codes, type: uint8, shape: [2, 32, 176], value_range: [0, 256]}
    - {name: scales, type: [bfloat16, float16, float32], shape: [2, 32, 3], value_range: [-0.02, 0.02]}
  attr: {weight_format: int4, group_size: 128}

- <<: *common
  case_name: Test_PackWeights_uint4
  input_desc:
    - {name: codes, type: uint8, shape: [[2, 32, 176], [2, 32, 48]], value_range: [0, 256]}
    - {name: scales, type: bfloat16, shape: [[2, 32, 11], [2, 32, 3]], value_range: [0, 1.0e+20]}
    - {name: zero_points, type: uint8, shape: [[2, 32, 11], [2, 32, 3]], value_range: [0, 16]}
    - {name: row_scale, type: float32, shape: [2, 32]}
  attr: {weight_format: uint4, group_size: 32}

- <<: *common
  case_name: Test_PackWeights_uint4_one_group
  input_desc:
    - {name: codes, type: uint8, shape: [2, 32, 80], value_range: [0, 256]}
    - {name: scales, type: float32, shape: [2, 32, 1]}
    - {name: zero_points, type: uint8, shape: [2, 32, 1], value_range: [0, 16]}
  attr: {weight_format: uint4, group_size: [0, 192, 2048]}

- <<: *common
  case_name: Test_PackWeights_int8_by_channel
  input_desc:
    - {name: codes, type: int8, shape: [2, 32, 352], value_range: [-128, 128]}
    - {name: scales, type: [float16, UNDEFINED], shape: [2, 32, 1]}
    - {name: row_scale, type: float32, shape: [2, 32]}
  attr: {weight_format: int8}

- <<: *common
  case_name: Test_PackWeights_fp8
  input_desc:
    - {name: codes, type: float8_e4m3fn, shape: [2, 32, 352], value_range: [-448, 448], offset: 8}
    - {name: scales, type: float32, shape: [2, 32, 6], value_range: [0, 1.0e-38]}
  attr: {weight_format: fp8, group_size: 64}

- <<: *common
  case_name: Test_PackWeights_mxfp8
  input_desc:
    - {name: codes, type: float8_e4m3fn, shape: [2, 32, 96], value_range: [-1, 1]}
    - {name: scales, type: uint8, shape: [2, 32, 3], value_range: [0, 3]}
  attr: {weight_format: mxfp8}
