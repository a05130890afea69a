# tests/python/experts/test_backward.py holds y to the bits of fused_experts.
- &common
  case_name: Test_FusedExpertsForward_16_bits
  op: FusedExpertsForward
  calc_expect_func_file: goldens/training.py
  error_threshold: [0.01, 0]
  tiling_key: all
  input_desc:
    - {name: x, type: bfloat16, shape: [6, 64], value_range: [-1, 1], row_padding: 8}
    - {name: w1, type: bfloat16, shape: [2, 48, 64], value_range: [-0.3, 0.3], transposed: true}
    - {name: w2, type: bfloat16, shape: [2, 64, 24], value_range: [-0.2, 0.2]}
    - {name: topk_ids, type: int32, shape: [6, 2], value_range: [-0.3, 2.2]}
    - {name: topk_weights, type: float32, shape: [6, 2], value_range: [0, 0.6]}
    - {name: w1_bias, type: float32, shape: [2, 48], value_range: [-1, 1]}
  output_desc: [{name: z, offset: 1}]
  attr: {interleaved: true}

# Packed weights have here the shapes that they have unpacked.
- <<: *common
  case_name: Test_FusedExpertsForward_packed_weights_save_nothing
  calc_input_func_file: goldens/packed.py
  input_desc:
    - {name: x, type: bfloat16, shape: [3, 64], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [2, 64, 64]}
    - {name: w2, type: uint8, shape: [2, 64, 32]}
    - {name: topk_ids, type: int32, shape: [3, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [3, 2]}
  output_desc: []
  attr: {weight_format: mxfp4}
