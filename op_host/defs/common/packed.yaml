# The sizes of the packed order, for an op with the attributes weight_format and group_size. They are
# here so that PyTorch can trace them, and a test holds them to tiling/gemm/packed.h. A row of k
# columns takes ceil_div(ceil_div(k, 64) * record_bytes, 32) + extra_bytes + k % 64 // 32 bytes.
require:
  - that: own_group == 0 or group_size == 0 or group_size == own_group
    else: "group_size is {group_size}, but {weight_format} has a scale for each {own_group} columns"
  - that: own_group > 0 or group_size == 32 or (group_size % 64 == 0 and 0 <= group_size <= 2048)
    else: "group_size is {group_size}, but must be 0, 32, or a multiple of 64 up to 2048"

let:
  code_bits: 8 if weight_format == 'int8' or weight_format == 'fp8' or weight_format == 'mxfp8' else 4
  own_group: 16 if weight_format == 'nvfp4' else 32 if weight_format == 'mxfp4' or weight_format == 'mxfp8' else 0
  scale_group: own_group or group_size
  record_groups: 4 if scale_group == 16 else 2 if scale_group == 32 else 1
  record_bytes: >-
    256 * code_bits + record_groups *
    ((32 if own_group else 64 if group_size else 0) + (16 if weight_format == 'uint4' else 0))
  extra_bytes: >-
    5 + (2 if own_group else 0 if group_size == 128 else group_size // 64) * code_bits // 4 +
    (1 if weight_format == 'fp8' else 0)
