# The rules for the experts' weights. An op that includes this, after packed.yaml, has their scales,
# the activation's attributes and max_cores, and tokens of type Row.
types:
  Weight: [bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, int8, uint8]
  Bias: [bfloat16, float16, float32]

require:
  - {that: 1 <= D <= 1048576, else: "the hidden size is {D}, outside 1 to 1048576"}
  - that: packed == (Weight == uint8)
    else: "weight_format is {weight_format}, but the weights are {Weight}: every format but plain takes the uint8 that pack_weights gives"
  - {that: packed or group_size == 0, else: "group_size is {group_size}, but the weights are plain"}
  - {that: not packed or itemsize(Row) == 2, else: "x is {Row}, but {weight_format} weights need bfloat16 or float16"}
  - {that: not (packed and has(w1_scale)), else: "packed {weight_format} weights hold their scales, so there can be no w1_scale"}
  - {that: not (packed and has(w2_scale)), else: "packed {weight_format} weights hold their scales, so there can be no w2_scale"}
  - {that: not packed or D % 32 == 0, else: "the hidden size is {D}, but packed weights need a multiple of 32"}
  - {that: packed or Dw == D, else: "w1 has {Dw} columns, but x has {D}"}
  - that: Dw == w1_width
    else: "w1 has {Dw} bytes a row, but pack_weights gives {w1_width} for {D} columns of {weight_format} with group_size {group_size}: was it packed with others?"
  - that: Iw == w2_width
    else: "w2 has {Iw} bytes a row, which pack_weights never gives for {weight_format} with group_size {group_size}"
  - {that: 1 <= I <= 1048576, else: "the intermediate size is {I}, outside 1 to 1048576"}
  - that: N == I or N == 2 * I
    else: "w1 has {N} rows an expert, but w2 has {I} columns, so it needs {2 * I}, or {I} with no gate"
  - that: N > I or not (interleaved or activation == 'clamped_swiglu')
    else: "interleaved and clamped_swiglu need a gate, but w1 has only {N} rows an expert"
  - that: N > I or not (activation == 'swiglu_limit' or activation == 'swiglu_limit_after' or activation == 'swiglu_softcap')
    else: "{activation} needs a gate, but w1 has only {N} rows an expert"
  - that: Row == Weight or itemsize(Row) > itemsize(Weight)
    else: "x is {Row}, but the weights are {Weight}"
  - that: packed or has(w1_scale) == has(w2_scale) == (itemsize(Weight) == 1)
    else: "the weights are {Weight}, and w1_scale and w2_scale go with 8-bit weights: both, or else neither"
  - that: not has(w1_scale) or w1_blocks or (D1 == 1 and (N1 == 1 or N1 == N))
    else: "w1_scale is [{E}, {N1}, {D1}], but must end in [1, 1], [{N}, 1] or [{w1_parts * ceil_div(w1_part, 128)}, {ceil_div(D, 128)}], or have blocks of 64 or 32 for those of 128"
  - that: not has(w2_scale) or w2_blocks or (I2 == 1 and (D2 == 1 or D2 == D))
    else: "w2_scale is [{E}, {D2}, {I2}], but must end in [1, 1], [{D}, 1] or [{ceil_div(D, 128)}, {ceil_div(I, 128)}], or have blocks of 64 or 32 for those of 128"
  - that: not (small_blocks and Weight == int8)
    else: "the shapes of w1_scale and w2_scale mean blocks of 64 or 32, but int8 weights need blocks of 128 × 128"
  - {that: max_cores >= 0, else: "max_cores is {max_cores}, but cannot be negative"}

let:
  packed: weight_format != 'plain'
  w2_records: max((Iw - extra_bytes) * 32 // record_bytes, 1)
  I: 64 * w2_records - (0 if Iw == ceil_div(w2_records * record_bytes, 32) + extra_bytes else 32) if packed else Iw
  w1_width: ceil_div(ceil_div(D, 64) * record_bytes, 32) + extra_bytes + D % 64 // 32 if packed else D
  w2_width: ceil_div(ceil_div(I, 64) * record_bytes, 32) + extra_bytes + I % 64 // 32 if packed else I
  # The gates and the ups each have blocks of their own, unless they are interleaved.
  w1_part: N if interleaved else I
  w1_parts: 1 if N == w1_part else 2
  # The sides of a scale block, as the count of scales tells them, or 0.
  w1_block_rows: 128 if N1 == w1_parts * ceil_div(w1_part, 128) else 64 if N1 == w1_parts * ceil_div(w1_part, 64) else 32 if N1 == w1_parts * ceil_div(w1_part, 32) else 0
  w1_block_columns: 128 if D1 == ceil_div(D, 128) else 64 if D1 == ceil_div(D, 64) else 32 if D1 == ceil_div(D, 32) else 0
  w2_block_rows: 128 if D2 == ceil_div(D, 128) else 64 if D2 == ceil_div(D, 64) else 32 if D2 == ceil_div(D, 32) else 0
  w2_block_columns: 128 if I2 == ceil_div(I, 128) else 64 if I2 == ceil_div(I, 64) else 32 if I2 == ceil_div(I, 32) else 0
  w1_blocks: w1_block_rows > 0 and w1_block_columns > 0 and N1 * D1 > 1
  w2_blocks: w2_block_rows > 0 and w2_block_columns > 0 and D2 * I2 > 1
  small_blocks: >-
    (w1_blocks and min(w1_block_rows, w1_block_columns) < 128) or
    (w2_blocks and min(w2_block_rows, w2_block_columns) < 128)
