op: unpack_weights
summary: Gives back the codes and scales that pack_weights was given.
doc: >
  Codes and zero points are the same, and so is scales × row_scale. If pack_weights had no
  row_scale, it is 1 here and the scales have their own values; otherwise only nvfp4 keeps the two
  apart as they were. Rows of the right size that were packed in another format, group_size or
  version of the order get a row_scale of NaN.

include: [common/packed.yaml, common/pack.yaml]

inputs:
  packed: {type: "uint8[E, N, B]", doc: From pack_weights.}

attrs:
  weight_format: {choices: [mxfp4, nvfp4, int4, uint4, int8, fp8, mxfp8], doc: As pack_weights was given.}
  group_size: {type: int, default: 0, doc: Likewise.}

require:
  - that: B == width
    else: "packed has {B} bytes a row, which pack_weights never gives for {weight_format} with group_size {group_size}"

let:
  records: max((B - extra_bytes) * 32 // record_bytes, 1)
  K: 64 * records - (0 if B == ceil_div(records * record_bytes, 32) + extra_bytes else 32)
  width: ceil_div(ceil_div(K, 64) * record_bytes, 32) + extra_bytes + K % 64 // 32
  groups: ceil_div(K, scale_group) if scale_group else 1

outputs:
  codes: {type: "code_dtype[E, N, K * code_bits // 8]", doc: As in pack_weights.}
  scales: {type: "scale_dtype[E, N, groups]", doc: Scales of 16 bits come back in float32.}
  zero_points: {type: "uint8[E, N, groups]", when: weight_format == 'uint4', doc: One for each group.}
  row_scale: {type: "float32[E, N]", doc: Multiplies a row.}
