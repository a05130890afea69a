op: pack_weights
summary: Puts weights of 4 or 8 bits, with their scales, in the order that the expert ops read.
doc: >
  A weight is (code - zero point) × scale × row_scale. Rows keep their order, and the result may be
  sliced by expert. Scales of 16 or 32 bits in groups are kept as float16, beside a power of two for
  the row: that is exact for 16-bit scales within 2^28 of the row's largest. A row whose scales are
  not all finite, or that has a NaN code or a zero point above 15, becomes NaN.

include: [common/packed.yaml, common/pack.yaml]

types:
  Code: [uint8, int8, float8_e4m3fn]
  Scale: [uint8, float8_e4m3fn, bfloat16, float16, float32]

inputs:
  codes: {type: "Code[E, N, C]", doc: "Two a byte in 4 bits, the low nibble first."}
  scales: {type: "Scale[E, N, S]", optional: true, doc: "One for each group, of which the last may be short. Optional only by channel."}
  zero_points: {type: "uint8[E, N, Z]", optional: true, doc: "For uint4: one for each group."}
  row_scale: {type: "float32[E, N]", optional: true, doc: "Multiplies a row, as NVFP4's global scale does."}

attrs:
  weight_format:
    choices: [mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8]
    doc: >
      mxfp4 is E2M1 and mxfp8 is E4M3, with an E8M0 byte for 32 columns. nvfp4 is E2M1 with an E4M3
      scale for 16. int4 is unsigned with the zero point 8, and uint4 has zero_points. Those two,
      int8 and fp8 have scales of 16 or 32 bits.
  group_size: {type: int, default: 0, doc: "The columns that share a scale. 0 is the format's own number, or else by channel."}

require:
  - {that: Code == code_dtype, else: "codes is {Code}, but {weight_format} has {code_dtype}"}
  - {that: has(scales) or scale_group == 0, else: "{weight_format} in groups of {scale_group} needs scales"}
  - that: own_group == 0 or Scale == scale_dtype
    else: "scales is {Scale}, but {weight_format} has {scale_dtype}"
  - that: own_group > 0 or not has(scales) or itemsize(Scale) > 1
    else: "scales is {Scale}, but {weight_format} has bfloat16, float16 or float32"
  - that: not has(scales) or S == groups
    else: "scales has {S} columns, but {K} columns of {weight_format} with group_size {group_size} need {groups}"
  - that: has(zero_points) == (weight_format == 'uint4')
    else: "weight_format is {weight_format}, and zero_points goes with uint4 and no other"
  - that: not has(zero_points) or Z == groups
    else: "zero_points has {Z} columns, but {K} columns with group_size {group_size} need {groups}"

let:
  K: C * 8 // code_bits
  groups: ceil_div(K, scale_group) if scale_group else 1
  B: ceil_div(ceil_div(K, 64) * record_bytes, 32) + extra_bytes + K % 64 // 32

outputs:
  packed: {type: "uint8[E, N, B]", doc: "A w1 or a w2, for the same weight_format and group_size."}
