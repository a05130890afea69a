# What pack_weights and unpack_weights share. An op that includes this has N rows of K columns.
require:
  - {that: N % 32 == 0, else: "an expert has {N} rows, but packed weights need a multiple of 32"}
  - that: K % 32 == 0 and 32 <= K <= 1048576
    else: "a row has {K} columns, but packed weights need a multiple of 32, up to 1048576"

let:
  code_dtype: uint8 if code_bits == 4 else int8 if weight_format == 'int8' else float8_e4m3fn
  scale_dtype: float8_e4m3fn if weight_format == 'nvfp4' else uint8 if own_group else float32

tiling_keys:
  520: {name: four_bits, when: code_bits == 4}
  521: {name: eight_bits, when: code_bits == 8}
