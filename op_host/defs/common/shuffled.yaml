# For an op that includes experts.yaml, and whose weights may have gone through AITER's shuffle.
require:
  - {that: not (shuffled and (w1_transposed or w2_transposed)), else: shuffled weights cannot be transposed}
  - {that: not (shuffled and packed), else: "the weights are packed {weight_format}, and so cannot be shuffled"}
  - that: not shuffled or (N % 16 == 0 and D % 32 == 0 and I % 32 == 0)
    else: "shuffled weights need sizes that are multiples of 32, but they are {D} and {I}"

let:
  fits_hopper: hopper_takes_weights and not (shuffled and interleaved)
