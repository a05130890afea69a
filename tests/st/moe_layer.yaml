- &common
  case_name: Test_MoeLayer_one_rank
  op: MoeLayer
  calc_expect_func_file: goldens/layer.py
  error_threshold: [0.01, 0]
  input_desc:
    - {name: x, type: bfloat16, shape: [[0, 32], [1, 32], [9, 32]], value_range: [-1, 1], row_padding: 3}
    - &w1 {name: w1, type: bfloat16, shape: [3, 32, 32], value_range: [-0.4, 0.4]}
    - &w2 {name: w2, type: bfloat16, shape: [3, 32, 16], value_range: [-0.3, 0.3]}
    - &router {name: router, type: bfloat16, shape: [3, 32], value_range: [-0.5, 0.5]}
    - &shared_w1 {name: shared_w1, type: bfloat16, shape: [1, 16, 32], value_range: [-0.4, 0.4]}
    - &shared_w2 {name: shared_w2, type: bfloat16, shape: [1, 32, 8], value_range: [-0.3, 0.3]}
  attr: {topk: 2, renormalize: true, shared_scale: 0.5, invariant: [false, true]}

- <<: *common
  case_name: Test_MoeLayer_norms_latent_rows_and_identity_experts
  input_desc:
    - {name: x, type: float16, shape: [5, 24], value_range: [-1, 1]}
    - {name: w1, type: float16, shape: [3, 16, 16], value_range: [-0.5, 0.5], transposed: true}
    - {name: w2, type: float16, shape: [3, 16, 8], value_range: [-0.5, 0.5]}
    - {name: router, type: float32, shape: [5, 24], value_range: [-2, 2]}
    - {name: router_bias, type: float32, shape: [5], value_range: [-1, 1]}
    - {name: router_scale, type: float16, shape: [24], value_range: [0.5, 2]}
    - {name: correction_bias, type: [float32, float16], shape: [5], value_range: [-0.1, 0.1]}
    - {name: padding, type: bool, value: [false, true, false, false, false]}
    - {name: shared_w1, type: float16, shape: [1, 8, 24], value_range: [-0.5, 0.5]}
    - {name: shared_w2, type: float16, shape: [1, 24, 8], value_range: [-0.3, 0.3]}
    - {name: shared_gate, type: float16, shape: [1, 24], value_range: [-0.5, 0.5]}
    - {name: latent_down, type: float16, shape: [16, 24], value_range: [-0.4, 0.4]}
    - {name: latent_up, type: float16, shape: [24, 16], value_range: [-0.3, 0.3]}
    - {name: latent_scale, type: float32, shape: [16], value_range: [0.5, 1]}
  attr:
    topk: 3
    scoring_func: sigmoid
    router_norm: 0.001
    latent_norm: 0.01
    identity_experts: 2
    weight_on_input: [false, true]
    shared_activation: relu2
    invariant: [false, true]

# A bound of 4 takes the low-latency exchange, and the cap takes several rounds.
- &ranks
  <<: *common
  case_name: Test_MoeLayer_three_ranks
  rank_size: 3
  group: {num_experts: 4, max_tokens: 100, ll_max_tokens: 4, max_topk: 3, dtype: bfloat16}
  input_desc:
    - {name: x, type: bfloat16, value_range: [-1, 1], per_rank: [{shape: [4, 32]}, {shape: [0, 32]}, {shape: [3, 32]}]}
    - {<<: *w1, per_rank: [{shape: [2, 32, 32]}, {shape: [2, 32, 32]}, {shape: [0, 32, 32]}]}
    - {<<: *w2, per_rank: [{shape: [2, 32, 16]}, {shape: [2, 32, 16]}, {shape: [0, 32, 16]}]}
    - {name: topk_ids, type: int64, value_range: [-1, 4], column_major: true, per_rank: &routes [{shape: [4, 3]}, {shape: [0, 3]}, {shape: [3, 3]}]}
    - {name: topk_weights, type: bfloat16, value_range: [0, 0.6], per_rank: *routes}
    - {name: num_tokens, type: int32, value: [3]}
    - *shared_w1
    - *shared_w2
  attr: {num_experts: 4, token_bound: [4, 0], invariant: [false, true], max_workspace: [0, 24000]}

- <<: *ranks
  case_name: Test_MoeLayer_overlap
  attr: {num_experts: 4, token_bound: [4, 0], overlap: true}

- case_name: Test_MoeLayer_ignored_attribute
  op: MoeLayer
  input_desc: &small
    - {name: x, type: bfloat16, shape: [2, 32]}
    - *w1
    - *w2
    - *router
  attr: {topk: 2, shared_scale: 2.0}
  expect: failed
  expect_message: would be ignored without shared_w1

- case_name: Test_MoeLayer_names_the_op_that_refuses
  op: MoeLayer
  input_desc: *small
  attr: {topk: 4}
  expect: failed
  expect_message: "moe_layer: topk_route: topk is 4"
