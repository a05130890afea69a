- case_name: Test_Linear_rounded_once
  op: Linear
  calc_expect_func_file: goldens/experts.py
  tiling_key: all
  input_desc:
    - {name: x, type: [bfloat16, float16], shape: [133, 200]}
    - {name: w, type: [bfloat16, float16], shape: [10, 200], row_padding: 8}

- case_name: Test_Linear_float32_with_bias
  op: Linear
  calc_expect_func_file: goldens/experts.py
  tiling_key: all
  input_desc:
    - {name: x, type: bfloat16, shape: [[0, 33], [3, 33]], row_padding: 1}
    - {name: w, type: bfloat16, shape: [261, 33]}
    - {name: bias, type: float32, shape: [261]}
  attr: {out_dtype: float32}

- case_name: Test_Linear_whole_warps_of_columns
  op: Linear
  calc_expect_func_file: goldens/experts.py
  tiling_key: all
  input_desc:
    - {name: x, type: bfloat16, shape: [70, 72], row_padding: 8}
    - {name: w, type: bfloat16, shape: [160, 72], row_padding: 8}
    - {name: bias, type: float32, shape: [160]}
  attr: {out_dtype: [auto, float32]}

- case_name: Test_Linear_unaligned_rows_of_aligned_sizes
  op: Linear
  calc_expect_func_file: goldens/experts.py
  tiling_key: all
  input_desc:
    - {name: x, type: float16, shape: [9, 72]}
    - {name: w, type: float16, shape: [32, 72], row_padding: 1}
  output_desc: [{name: y, row_padding: 1}]
  attr: {out_dtype: [auto, float32]}

- case_name: Test_Linear_split
  op: Linear
  calc_expect_func_file: goldens/experts.py
  tiling_key: split_bfloat16
  input_desc:
    - {name: x, type: bfloat16, shape: [[0, 616], [1, 616], [50, 616]], row_padding: 8}
    - {name: w, type: bfloat16, shape: [35, 616]}
    - {name: bias, type: [float32, bfloat16, float16], shape: [35]}
  attr: {out_dtype: [auto, float32], invariant: false}

- case_name: Test_Linear_split_unaligned
  op: Linear
  calc_expect_func_file: goldens/experts.py
  tiling_key: split_float16
  input_desc:
    - {name: x, type: float16, shape: [[17, 1], [369, 163], [17, 160], [2, 600]], row_padding: 1}
    - {name: w, type: float16, shape: [[3, 1], [3, 163], [3, 160], [3, 600]]}
  output_desc:
    - {name: y, row_padding: 3, offset: 1}
  attr: {invariant: false}

- case_name: Test_Linear_dot_products
  op: Linear
  calc_expect_func_file: goldens/experts.py
  input_desc:
    - {name: x, type: bfloat16, shape: [[1, 8], [3, 4360], [2, 1163]], row_padding: 8}
    - {name: w, type: bfloat16, shape: [[1, 8], [5, 4360], [7, 1163]]}
    - {name: bias, type: float32, shape: [[1], [5], [7]]}
  output_desc:
    - {name: y, row_padding: 3, offset: 1}
  attr: {out_dtype: [auto, float32], invariant: false}

# Two weights that are equal in 16 bits, and whose difference needs all 24.
- case_name: Test_Linear_every_bit_of_float32_weights
  op: Linear
  input_desc:
    - {name: x, type: [bfloat16, float16], value: [[1024, -1024]]}
    - {name: w, type: float32, value: [[1.99999988079071044921875, 1.9999997615814208984375]]}
  attr: {out_dtype: float32}
  output_desc: [{name: y, value: [[0.0001220703125]]}]
  error_threshold: [0, 0]

- case_name: Test_Linear_float32_weights
  op: Linear
  calc_expect_func_file: goldens/experts.py
  input_desc:
    - {name: x, type: bfloat16, shape: [[19, 616], [2, 37]]}
    - {name: w, type: float32, shape: [[35, 616], [3, 37]], row_padding: 8}
  attr: {out_dtype: float32}

- case_name: Test_Linear_float32_weights_by_float16
  op: Linear
  calc_expect_func_file: goldens/experts.py
  input_desc:
    - {name: x, type: float16, shape: [[19, 616], [2, 37]]}
    - {name: w, type: float32, shape: [[35, 616], [3, 37]]}
  attr: {out_dtype: float32}
