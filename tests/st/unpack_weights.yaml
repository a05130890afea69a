# The input's shape is the one that it has unpacked. 352 columns end in half a record.
- &common
  case_name: Test_UnpackWeights_own_groups_and_channels
  op: UnpackWeights
  calc_input_func_file: goldens/packed.py
  calc_expect_func_file: goldens/packed.py
  input_desc: [{name: packed, type: uint8, shape: [[2, 64, 352], [1, 32, 64]]}]
  attr: {weight_format: [mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]}

- <<: *common
  case_name: Test_UnpackWeights_groups_unaligned
  input_desc: [{name: packed, type: uint8, shape: [2, 32, 352], offset: 3}]
  output_desc: [{name: codes, offset: 1}]
  attr: {weight_format: [uint4, fp8], group_size: [32, 64, 192, 2048]}
