- case_name: Test_MaskRoutes
  op: MaskRoutes
  calc_expect_func_file: goldens/routing_gradients.py
  input_desc:
    - {name: values, type: float32, shape: [[0, 2], [5, 3], [300, 8]], row_padding: 1}
    - {name: topk_ids, type: int64, shape: [[0, 2], [5, 3], [300, 8]], value_range: [-2, 3], column_major: true}
  error_threshold: [0, 0]

- case_name: Test_MaskRoutes_by_hand
  op: MaskRoutes
  input_desc:
    - {name: values, type: float32, value: [[1, nan], [3, 4]]}
    - {name: topk_ids, type: int32, value: [[0, -1], [-1, 7]]}
  output_desc: [{name: masked, value: [[1, 0], [0, 4]]}]
