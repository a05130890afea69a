# The ranges make results about 1, where a threshold is both absolute and relative.
- &common
  case_name: Test_FusedExperts_16_bits
  op: FusedExperts
  calc_expect_func_file: goldens/experts.py
  error_threshold: [0.01, 0]
  tiling_key: all
  input_desc:
    - {name: x, type: [bfloat16, float16], shape: [70, 136], value_range: [-1, 1], row_padding: 8}
    - {name: w1, type: [bfloat16, float16], shape: [2, 272, 136], value_range: [-0.3, 0.3]}
    - {name: w2, type: [bfloat16, float16], shape: [2, 136, 136], value_range: [-0.2, 0.2]}
    - {name: topk_ids, type: [int32, int64], shape: [70, 3], value_range: [-0.2, 2.1]}
    - {name: topk_weights, type: [float32, float16], shape: [70, 3], value_range: [0, 0.6]}

- <<: *common
  case_name: Test_FusedExperts_odd_sizes_biases_and_map
  input_desc:
    - {name: x, type: bfloat16, shape: [[0, 75], [9, 75]], value_range: [-1, 1], offset: 1}
    - {name: w1, type: bfloat16, shape: [3, 14, 75], value_range: [-0.6, 0.6], offset: 3}
    - {name: w2, type: bfloat16, shape: [3, 75, 7], value_range: [-0.2, 0.2]}
    - {name: topk_ids, type: int64, shape: [[0, 2], [9, 2]], value_range: [-1, 7], column_major: true}
    - {name: topk_weights, type: bfloat16, shape: [[0, 2], [9, 2]], row_padding: 1}
    - {name: w1_bias, type: bfloat16, shape: [3, 14], value_range: [-1, 1]}
    - {name: w2_bias, type: bfloat16, shape: [3, 75], value_range: [-1, 1]}
    - {name: expert_map, type: int32, value: [2, -1, 0, 4, 1, 1]}
  output_desc: [{name: y, offset: 1, row_padding: 2}]
  attr: {activation: clamped_swiglu, interleaved: true, limit: 1.5}

- <<: *common
  case_name: Test_FusedExperts_activations_with_and_without_gate
  tiling_key: narrow
  input_desc:
    - {name: x, type: float16, shape: [5, 32], value_range: [-1, 1]}
    - {name: w1, type: float16, shape: [[2, 32, 32], [2, 64, 32]], value_range: [-0.5, 0.5]}
    - {name: w2, type: float16, shape: [2, 32, 32], value_range: [-0.3, 0.3]}
    - {name: topk_ids, type: int32, shape: [5, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [5, 2]}
  attr: {activation: [silu, gelu, gelu_tanh, relu2], shuffled: true, weight_first: true}
  error_threshold: [0.002, 0]

- &blocks
  <<: *common
  case_name: Test_FusedExperts_block_scales
  tiling_key: [narrow, medium]
  input_desc:
    - {name: x, type: bfloat16, shape: [20, 272], value_range: [-1, 1]}
    - {name: w1, type: float8_e4m3fn, shape: [2, 512, 272], value_range: [-200, 200]}
    - {name: w2, type: float8_e4m3fn, shape: [2, 272, 256], value_range: [-200, 200]}
    - {name: topk_ids, type: int32, shape: [20, 2], value_range: [-0.2, 2]}
    - {name: topk_weights, type: float32, shape: [20, 2]}
    - {name: w1_scale, type: float32, shape: [2, 4, 3], value_range: [0.0003, 0.0015]}
    - {name: w2_scale, type: float32, shape: [2, 3, 2], value_range: [0.0002, 0.001]}

- <<: *blocks
  case_name: Test_FusedExperts_blocks_of_a_shard
  input_desc:
    - {name: x, type: bfloat16, shape: [5, 272], value_range: [-1, 1]}
    - {name: w1, type: float8_e4m3fn, shape: [2, 320, 272], value_range: [-200, 200]}
    - {name: w2, type: float8_e4m3fn, shape: [2, 272, 160], value_range: [-200, 200]}
    - {name: topk_ids, type: int32, shape: [5, 2], value_range: [-0.2, 2]}
    - {name: topk_weights, type: float32, shape: [5, 2]}
    - {name: w1_scale, type: float32, shape: [[2, 4, 3], [2, 6, 9]], value_range: [0.0003, 0.0015]}
    - {name: w2_scale, type: float32, shape: [[2, 3, 2], [2, 9, 3]], value_range: [0.0002, 0.001]}

- <<: *common
  case_name: Test_FusedExperts_scales_by_row_or_expert
  input_desc:
    - {name: x, type: [bfloat16, float16], shape: [7, 150], value_range: [-1, 1]}
    - {name: w1, type: [int8, float8_e4m3fnuz], shape: [2, 280, 150], value_range: [-128, 128]}
    - {name: w2, type: [int8, float8_e4m3fnuz], shape: [2, 150, 140], value_range: [-128, 128]}
    - {name: topk_ids, type: int32, shape: [7, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [7, 2]}
    - {name: w1_scale, type: float32, shape: [[2, 280, 1], [2, 1, 1]], value_range: [0.001, 0.003]}
    - {name: w2_scale, type: float32, shape: [[2, 150, 1], [2, 1, 1]], value_range: [0.001, 0.002]}
    - {name: w1_bias, type: float32, shape: [2, 280], value_range: [-1, 1]}

- &chunks
  <<: *common
  case_name: Test_FusedExperts_quantised_x_in_chunks
  tiling_key: [narrow, medium]
  input_desc:
    - {name: x, type: float8_e4m3fn, shape: [11, 160], value_range: [-400, 400]}
    - {name: w1, type: float8_e4m3fn, shape: [2, 160, 160], value_range: [-400, 400]}
    - {name: w2, type: float8_e4m3fn, shape: [2, 160, 80], value_range: [-400, 400]}
    - {name: topk_ids, type: int32, shape: [11, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [11, 2]}
    - {name: w1_scale, type: float32, shape: [2, 2, 2], value_range: [0.0002, 0.001]}
    - {name: w2_scale, type: float32, shape: [2, 2, 1], value_range: [0.0002, 0.0006]}
    - {name: x_scale, type: float32, shape: [[11, 1], [11, 2]], value_range: [0.001, 0.003], column_major: true}
  attr: {interleaved: true, out_dtype: float16, max_workspace: 5000}

# More steps than stages and more items than blocks, so that Hopper's rings go round.
- <<: *common
  case_name: Test_FusedExperts_hopper_options
  tiling_key: [hopper_narrow, hopper_wide]
  input_desc:
    - {name: x, type: float16, shape: [12, 520], value_range: [-1, 1]}
    - {name: w1, type: float16, shape: [5, 80, 520], value_range: [-0.2, 0.2]}
    - {name: w2, type: float16, shape: [5, 520, 40], value_range: [-0.2, 0.2]}
    - {name: topk_ids, type: int32, shape: [12, 3], value_range: [0, 6]}
    - {name: topk_weights, type: float32, shape: [12, 3]}
    - {name: w1_bias, type: float16, shape: [5, 80], value_range: [-1, 1]}
    - {name: w2_bias, type: float16, shape: [5, 520], value_range: [-1, 1]}
    - {name: expert_map, type: int32, value: [2, 5, 0, 4, 1, 3]}
  output_desc: [{name: y, offset: 1}]
  attr: {activation: clamped_swiglu, interleaved: true, limit: 1.5, weight_first: true}

- <<: *common
  case_name: Test_FusedExperts_tall_tiles
  tiling_key: hopper_tall
  input_desc:
    - {name: x, type: bfloat16, shape: [[1, 96], [120, 96]], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [2, 64, 96], value_range: [-0.3, 0.3]}
    - {name: w2, type: bfloat16, shape: [2, 96, 32], value_range: [-0.2, 0.2]}
    - {name: topk_ids, type: int32, shape: [[1, 3], [120, 3]], value_range: [-0.2, 2.1]}
    - {name: topk_weights, type: float32, shape: [[1, 3], [120, 3]], value_range: [0, 0.6]}
  output_desc: [{name: y, offset: 1}]

# wgmma sums fp8 with fewer bits than float32, so on a card some of h rounds the other way. There
# the Python tests hold these keys to a limit for each row.
- <<: *blocks
  case_name: Test_FusedExperts_block_scales_on_hopper
  tiling_key: [hopper_narrow, hopper_wide]
  platforms: [cpu]

- <<: *chunks
  case_name: Test_FusedExperts_quantised_x_on_hopper
  tiling_key: [hopper_narrow, hopper_wide]
  platforms: [cpu]

- <<: *common
  case_name: Test_FusedExperts_hopper_on_unaligned_views
  platforms: [cpu]
  tiling_key: [hopper_narrow, hopper_wide]
  input_desc:
    - {name: x, type: bfloat16, shape: [100, 144], value_range: [-1, 1]}
    - {name: w1, type: float8_e4m3fn, shape: [1, 288, 144], value_range: [-128, 128], offset: 4}
    - {name: w2, type: float8_e4m3fn, shape: [1, 144, 144], value_range: [-128, 128]}
    - {name: topk_ids, type: int32, shape: [100, 1], value: 0}
    - {name: topk_weights, type: float32, shape: [100, 1]}
    - {name: w1_scale, type: float32, shape: [1, 3, 2], value_range: [0.001, 0.003]}
    - {name: w2_scale, type: float32, shape: [1, 144, 1], value_range: [0.001, 0.002]}
  attr: {interleaved: true}

- case_name: Test_FusedExperts_scales_of_another_shape
  op: FusedExperts
  input_desc:
    - {name: x, type: bfloat16, shape: [1, 256]}
    - {name: w1, type: int8, shape: [1, 256, 256]}
    - {name: w2, type: int8, shape: [1, 256, 128]}
    - {name: topk_ids, type: int32, shape: [1, 1]}
    - {name: topk_weights, type: float32, shape: [1, 1]}
    - {name: w1_scale, type: float32, shape: [1, 3, 4]}
    - {name: w2_scale, type: float32, shape: [1, 2, 1]}
  expect: failed
  expect_message: "w1_scale is [1, 3, 4], but must end in [1, 1], [256, 1] or [2, 2]"

# Gates and ups reach about 4, well past the limits and the caps.
- &gates
  <<: *common
  case_name: Test_FusedExperts_limits
  input_desc:
    - {name: x, type: float16, shape: [5, 32], value_range: [-1, 1]}
    - {name: w1, type: float16, shape: [2, 32, 32], value_range: [-1, 1]}
    - {name: w2, type: float16, shape: [2, 32, 16], value_range: [-0.5, 0.5]}
    - {name: topk_ids, type: int32, shape: [5, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [5, 2]}
  attr: {activation: [swiglu_limit, swiglu_limit_after], limit: 1.25}
  error_threshold: [0.002, 0]

- <<: *gates
  case_name: Test_FusedExperts_soft_caps
  attr: {activation: swiglu_softcap, gate_cap: 1.5, up_cap: [0.0, 2.0]}

- &ignored
  <<: *gates
  case_name: Test_FusedExperts_alpha_that_would_be_ignored
  tiling_key: narrow
  attr: {activation: swiglu_limit, alpha: 2.0}
  expect: failed
  expect_message: alpha is 2, but only clamped_swiglu has an alpha

- <<: *ignored
  case_name: Test_FusedExperts_cap_that_would_be_ignored
  attr: {up_cap: 2.0}
  expect_message: but only swiglu_softcap has caps

- <<: *ignored
  case_name: Test_FusedExperts_limit_of_zero
  attr: {activation: swiglu_limit_after, limit: 0.0}
  expect_message: limit is 0, but must be positive

- <<: *common
  case_name: Test_FusedExperts_identity_experts
  input_desc:
    - {name: x, type: float16, shape: [[1, 32], [9, 32]], value_range: [-1, 1], row_padding: 1}
    - {name: w1, type: float16, shape: [2, 32, 32], value_range: [-0.5, 0.5]}
    - {name: w2, type: float16, shape: [2, 32, 16], value_range: [-0.5, 0.5]}
    - {name: topk_ids, type: int64, shape: [[1, 9], [9, 9]], value_range: [-1, 7]}
    - {name: topk_weights, type: float32, shape: [[1, 9], [9, 9]], value_range: [0, 0.4]}
    - {name: expert_map, type: int32, value: [1, -1, 0]}
  attr: {identity_experts: 2, weight_first: [false, true]}

- <<: *common
  case_name: Test_FusedExperts_transposed
  input_desc:
    - {name: x, type: bfloat16, shape: [[18, 200], [3, 75]], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [[2, 272, 200], [2, 14, 75]], value_range: [-0.25, 0.25], transposed: true}
    - {name: w2, type: bfloat16, shape: [[2, 200, 136], [2, 75, 7]], value_range: [-0.2, 0.2], transposed: true}
    - {name: topk_ids, type: int32, shape: [[18, 2], [3, 2]], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [[18, 2], [3, 2]]}
  attr: {interleaved: [false, true]}

# Packed weights have here the shapes that they have unpacked. 96 and 160 end in half a record.
# The golden rounds each weight, which the portable keys do not in tiny matrices with 16-bit scales.
- &packed
  <<: *common
  case_name: Test_FusedExperts_packed_formats
  calc_input_func_file: goldens/packed.py
  input_desc:
    - {name: x, type: [bfloat16, float16], shape: [11, 160], value_range: [-1, 1], row_padding: 8}
    - {name: w1, type: uint8, shape: [2, 192, 160]}
    - {name: w2, type: uint8, shape: [2, 160, 96]}
    - {name: topk_ids, type: int32, shape: [11, 2], value_range: [-0.2, 2]}
    - {name: topk_weights, type: float32, shape: [11, 2], value_range: [0, 0.6]}
  attr: {weight_format: [mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]}

- <<: *packed
  case_name: Test_FusedExperts_packed_groups_without_gate
  input_desc:
    - {name: x, type: bfloat16, shape: [3, 288], value_range: [-1, 1]}
    - {name: w1, type: uint8, shape: [2, 96, 288]}
    - {name: w2, type: uint8, shape: [2, 288, 96]}
    - {name: topk_ids, type: int32, shape: [3, 2], value_range: [0, 2]}
    - {name: topk_weights, type: float32, shape: [3, 2], value_range: [0, 0.6]}
  attr: {weight_format: [int4, uint4, int8, fp8], group_size: [32, 128], activation: relu2}

- <<: *packed
  case_name: Test_FusedExperts_packed_unaligned_with_biases_and_map
  input_desc:
    - {name: x, type: bfloat16, shape: [[0, 96], [1, 96], [9, 96]], value_range: [-1, 1], offset: 1}
    - {name: w1, type: uint8, shape: [3, 64, 96], offset: 3}
    - {name: w2, type: uint8, shape: [3, 96, 32], offset: 8}
    - {name: topk_ids, type: int64, shape: [[0, 4], [1, 4], [9, 4]], value_range: [-1, 7]}
    - {name: topk_weights, type: bfloat16, shape: [[0, 4], [1, 4], [9, 4]], value_range: [0, 0.4]}
    - {name: w1_bias, type: bfloat16, shape: [3, 64], value_range: [-1, 1]}
    - {name: w2_bias, type: bfloat16, shape: [3, 96], value_range: [-1, 1]}
    - {name: expert_map, type: int32, value: [2, -1, 0, 4, 1, 1]}
  output_desc: [{name: y, offset: 1, row_padding: 2}]
  attr: {weight_format: mxfp4, activation: clamped_swiglu, interleaved: true, limit: 1.5}

- <<: *common
  case_name: Test_FusedExperts_transposed_in_whole_boxes
  input_desc:
    - {name: x, type: bfloat16, shape: [5, 64], value_range: [-1, 1]}
    - {name: w1, type: bfloat16, shape: [3, 128, 64], value_range: [-0.3, 0.3], transposed: true}
    - {name: w2, type: bfloat16, shape: [3, 64, 64], value_range: [-0.2, 0.2], transposed: true}
    - {name: topk_ids, type: int32, shape: [5, 2], value_range: [0, 3]}
    - {name: topk_weights, type: float32, shape: [5, 2], value_range: [0, 0.6]}
