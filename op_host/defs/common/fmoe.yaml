# What AITER's fmoe ops share. An op that includes this defines fits_hopper.
let:
  hopper_takes_sizes: D % 16 == 0 and I % 16 == 0 and E * max(2 * I, D) < 2147483648

require:
  - that: 1 <= E <= 65536 and 1 <= D <= 1048576 and 1 <= I <= 1048576
    else: "there are {E} experts of {D} by {I}, outside 1 to 65536 and 1 to 1048576"
  - {that: 1 <= topk <= 127, else: "topk is {topk}, outside 1 to 127"}
  - {that: 1 <= block_size <= 65536, else: "block_size is {block_size}, outside 1 to 65536"}
  - {that: V >= 1, else: num_valid_ids is empty}
  - {that: "T < 16777216 and max(T * topk, P) <= 1073741824", else: "{T} tokens in lists of {P} are too many"}

tiling_keys:
  500: {name: narrow, kernels: experts, doc: "Tiles of 16 rows, which stream the weights."}
  501: {name: medium, kernels: experts, doc: Tiles of 64 rows.}
  503: {name: hopper_narrow, kernels: experts, when: fits_hopper, doc: "Tiles of 16 rows on wgmma, which stream the weights."}
  504: {name: hopper_wide, kernels: experts, when: fits_hopper, doc: Tiles of 128 rows on wgmma.}
