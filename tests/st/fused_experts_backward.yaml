# The ranges make results about 1, where a threshold is both absolute and relative.
# tests/python/experts/test_backward.py holds each gradient to 1% by its norm.
- &common
  case_name: Test_FusedExpertsBackward_every_key
  op: FusedExpertsBackward
  calc_expect_func_file: goldens/training.py
  error_threshold: [0.02, 0]
  tiling_key: all
  input_desc:
    - {name: grad_y, type: bfloat16, shape: [12, 64], value_range: [-1, 1], row_padding: 8}
    - {name: x, type: bfloat16, shape: [12, 64], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [2, 128, 64], value_range: [-0.3, 0.3]}
    - {name: w2, type: bfloat16, shape: [2, 64, 64], value_range: [-0.2, 0.2]}
    - {name: topk_ids, type: int32, shape: [12, 2], value_range: [-0.3, 2.2]}
    - {name: topk_weights, type: float32, shape: [12, 2], value_range: [0, 0.6]}
  attr: &wanted {wants_x: true, wants_w1: true, wants_w2: true, wants_topk_weights: true}

- <<: *common
  case_name: Test_FusedExpertsBackward_odd_sizes_biases_map_and_identity
  tiling_key: narrow
  input_desc:
    - {name: grad_y, type: float16, shape: [[0, 75], [9, 75]], value_range: [-1, 1], offset: 1}
    - {name: x, type: float16, shape: [[0, 75], [9, 75]], value_range: [-1, 1], row_padding: 3}
    - {name: w1, type: float16, shape: [3, 14, 75], value_range: [-0.6, 0.6], offset: 3}
    - {name: w2, type: float16, shape: [3, 75, 7], value_range: [-0.2, 0.2], transposed: true}
    - {name: topk_ids, type: int64, shape: [[0, 3], [9, 3]], value_range: [-1, 8], column_major: true}
    - {name: topk_weights, type: bfloat16, shape: [[0, 3], [9, 3]], row_padding: 1}
    - {name: w1_bias, type: bfloat16, shape: [3, 14], value_range: [-1, 1]}
    - {name: w2_bias, type: bfloat16, shape: [3, 75], value_range: [-1, 1]}
    - {name: expert_map, type: int32, value: [2, -1, 0, 4, 0, 2]}
  output_desc: [{name: grad_w1, offset: 1}]
  attr:
    <<: *wanted
    wants_w1_bias: true
    wants_w2_bias: true
    wants_operands: true
    activation: clamped_swiglu
    interleaved: true
    limit: 1.5
    identity_experts: 1
    weight_first: [false, true]

- <<: *common
  case_name: Test_FusedExpertsBackward_8_bits
  tiling_key: narrow
  input_desc:
    - {name: grad_y, type: bfloat16, shape: [5, 140], value_range: [-1, 1]}
    - {name: x, type: bfloat16, shape: [5, 140], value_range: [-1, 1]}
    - {name: w1, type: [float8_e4m3fn, float8_e4m3fnuz, int8], shape: [2, 80, 140], value_range: [-100, 100]}
    - {name: w2, type: [float8_e4m3fn, float8_e4m3fnuz, int8], shape: [2, 140, 40], value_range: [-100, 100]}
    - {name: topk_ids, type: int32, shape: [5, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [5, 2]}
    - {name: w1_scale, type: float32, shape: [2, 2, 2], value_range: [0.001, 0.003]}
    - {name: w2_scale, type: float32, shape: [2, 140, 1], value_range: [0.0005, 0.002]}
  attr: {wants_x: true, wants_topk_weights: true}

# Packed weights have here the shapes that they have unpacked.
- &packed
  <<: *common
  case_name: Test_FusedExpertsBackward_packed_weights
  calc_input_func_file: goldens/packed.py
  tiling_key: narrow
  input_desc:
    - {name: grad_y, type: float16, shape: [5, 96], value_range: [-1, 1]}
    - {name: x, type: float16, shape: [5, 96], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [2, 64, 96], offset: 1}
    - {name: w2, type: uint8, shape: [2, 96, 32]}
    - {name: topk_ids, type: int32, shape: [5, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [5, 2]}
  attr: {wants_x: true, wants_topk_weights: true, weight_format: [mxfp4, uint4]}

- <<: *packed
  case_name: Test_FusedExpertsBackward_packed_weights_have_no_gradient
  attr: {wants_w2: true, weight_format: mxfp4}
  expect: failed
  expect_message: only those in bfloat16 or float16 have a gradient
