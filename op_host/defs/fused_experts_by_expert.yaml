op: fused_experts_by_expert
summary: Runs rows that are already grouped by expert through their experts.
doc: >
  It takes the by-expert layouts of the exchange as they are, and computes as fused_experts does,
  with no sum. Padded has G = E, and expert e's rows are x[e, :count[e]]. Packed has
  G = 1, and each expert's rows follow those of the one before. Other rows are neither read nor
  written, and a count is held to the rows that there are. y may be x.

include: [common/packed.yaml, common/expert_weights.yaml, common/experts.yaml, common/shuffled.yaml, common/by_counts.yaml]

inputs:
  x: {type: "Row[G, C, D]", strided: rows, doc: The rows.}
  w1: {type: "Weight[E, N, Dw]", transposable: true, doc: "Each expert's gate rows, then its up rows; or N = I, for no gate. Unless packed, Dw = D."}
  w2: {type: "Weight[E, D, Iw]", transposable: true, doc: "The down projections. Unless packed, Iw = I."}
  count: {type: "int32[E]", doc: The rows of each expert.}
  w1_scale:
    type: float32[E, N1, D1]
    optional: true
    doc: "For 8-bit weights: one an expert, one a row, or one for each block. A block's sides are 128, or in fp8 also 64 or 32. Gate rows and up rows each start a block, unless interleaved."
  w2_scale: {type: "float32[E, D2, I2]", optional: true, doc: Likewise.}
  x_scale: {type: "float32[G, C, S]", strided: rows, optional: true, doc: "For an 8-bit x: one a row, or one for each 128 columns."}
  w1_bias: {type: "Bias[E, N]", optional: true, doc: Added before the activation.}
  w2_bias: {type: "Bias[E, D]", optional: true, doc: Added to the result.}
  row_weights: {type: "Factor[G, C]", strided: any, optional: true, since: 2, doc: "Multiplies a row's result, before it is rounded."}

attrs:
  activation:
    choices: [silu, gelu, gelu_tanh, relu2, clamped_swiglu, swiglu_limit, swiglu_limit_after, swiglu_softcap]
    default: silu
    doc: As in fused_experts.
  interleaved: {type: bool, default: false, doc: Whether gate and up rows alternate.}
  alpha: {type: float, default: 1.702, doc: For clamped_swiglu.}
  limit: {type: float, default: 7.0, doc: "For clamped_swiglu, swiglu_limit and swiglu_limit_after."}
  out_dtype:
    choices: [auto, bfloat16, float16]
    default: auto
    doc: "auto is x's dtype, or bfloat16 if that has 8 bits."
  invariant: {type: bool, default: false, doc: "Allows only keys under which a row's bits do not depend on the batch."}
  shuffled: {type: bool, default: false, doc: Whether the weights went through AITER's shuffle_weight.}
  expected_rows: {type: int, default: 0, doc: "About the sum of count, to choose a key by; 0 stands for C."}
  gate_cap: {type: float, default: 0.0, since: 2, doc: "For swiglu_softcap. 0 is no cap."}
  up_cap: {type: float, default: 0.0, since: 2, doc: Likewise.}
  max_cores: {type: int, default: 0, since: 2, doc: As in fused_experts.}
  weight_format:
    choices: [plain, mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]
    default: plain
    since: 2
    doc: As in fused_experts.
  group_size: {type: int, default: 0, since: 2, doc: Likewise.}

outputs:
  y: {type: "Out[G, C, D]", strided: rows, in_place: x, doc: A row for each row in use.}

tiling_keys:
  513: {name: hopper_tall, kernels: experts, when: fits_hopper and fits_tall_tiles and not shuffled, doc: Tiles of 8 to 160 rows on wgmma.}

gradient:
  require:
    - {that: Row == Out, else: "x is {Row}, but y is {Out}"}
    - {that: not shuffled, else: the weights are shuffled}
    - {that: itemsize(Weight) == 2 or not (wants_w1 or wants_w2), else: "the weights are {Weight}; freeze them"}
  forward: [{op: fused_experts_by_expert_forward, with: {tiling_key: tiling_key}}]
  backward: [{op: fused_experts_by_expert_backward}]
