op: convert_dispatch_output
summary: Regroups the rows that a rank has received by local expert.
doc: >
  Each route to a local expert gets a copy of its row, in order of expert, source rank, row and k. An
  id that a row repeats counts each time. The results are G groups of C rows: one for each expert if
  padded, and one for all if packed. Routes that do not fit their group are dropped and counted. The
  input is dispatch's output, or the fixed slots flattened to rows.

types:
  Row: [bfloat16, float16, float32, float8_e4m3fn, float8_e4m3fnuz, int8]
  Id: [int32, int64]
  Scale: [float32, int32]

inputs:
  x: {type: "Row[N, H]", strided: rows, doc: The received rows.}
  scales: {type: "Scale[N, S]", strided: any, optional: true, doc: "Scales of x, plain or packed."}
  topk_ids: {type: "Id[N, K]", strided: any, doc: Local expert ids; any other value is unrouted.}
  src_pos:
    type: int32[N]
    doc: Each row's origin, as rank × max_tokens + token. A row with any other value is unrouted.
  total: {type: "int32[1]", optional: true, doc: The rows in use. Later ones are unrouted.}

attrs:
  experts_per_rank: {type: int, doc: The number of local experts.}
  rank_size: {type: int, doc: The number of ranks.}
  max_tokens: {type: int, doc: The bound on a rank's tokens that src_pos was written with.}
  layout: {choices: [padded, packed], default: padded, doc: Whether each expert has a group of its own.}
  capacity:
    type: int
    default: -1
    doc: The rows of a group; -1 is rank_size × max_tokens if padded, and N × K with every gap if packed.
  transpose_scales: {type: bool, default: false, doc: "Whether packed_scales is [G, S, C]."}
  alignment: {type: int, default: 1, since: 2, doc: "If packed, each expert's rows start at a multiple of this."}

require:
  - that: 1 <= experts_per_rank <= 8192
    else: "experts_per_rank is {experts_per_rank}, outside 1 to 8192"
  - {that: 1 <= rank_size <= 384, else: "rank_size is {rank_size}, outside 1 to 384"}
  - {that: 1 <= max_tokens <= 1048576, else: "max_tokens is {max_tokens}, outside 1 to 1048576"}
  - {that: -1 <= capacity <= 2147483647, else: "capacity is {capacity}, outside 0 to 2147483647"}
  - {that: 1 <= K <= 32, else: "topk_ids has {K} columns, outside 1 to 32"}
  - {that: H <= 16777216, else: "x has rows of {H}, more than 16777216"}
  - {that: S <= 16777216, else: "scales has {S} columns, more than 16777216"}
  - {that: N * K <= 2147483647, else: "topk_ids has {N} × {K} routes, which overflows int32"}
  - {that: 1 <= alignment <= 65536, else: "alignment is {alignment}, outside 1 to 65536"}
  - {that: alignment == 1 or layout == 'packed', else: "alignment is {alignment}, but is for the packed layout"}
  - that: N * K + alignment * experts_per_rank <= 2147483647 or alignment == 1
    else: "{N * K} routes to {experts_per_rank} experts, aligned to {alignment}, overflow int32"
  - {that: G * C <= 2147483647, else: "packed_x would have {G} × {C} rows, which overflows int32"}

let:
  Gaps: (alignment - 1) * experts_per_rank
  G: experts_per_rank if layout == 'padded' else 1
  C: capacity if capacity >= 0 else rank_size * max_tokens if layout == 'padded' else N * K + Gaps

outputs:
  packed_x: {type: "Row[G, C, H]", doc: The rows by expert. Those that no route takes are not written.}
  packed_scales:
    type: Scale[G, S if transpose_scales else C, C if transpose_scales else S]
    when: has(scales)
    doc: Their scales.
  count: {type: "int32[experts_per_rank]", doc: The rows that each expert was given.}
  src_info: {type: "int32[G, C]", doc: "Each row's src_pos; -1 where no route lands."}
  layout_range:
    type: int64[experts_per_rank, rank_size]
    doc: For each expert and source rank, begin << 32 | count, with begin counted within the group.
  slot_map: {type: "int32[N, K]", doc: "Each route's row, g × C + i; -1 if unrouted or dropped."}
  dropped: {type: "int32[1]", doc: The number of routes that did not fit.}

tiling_keys:
  60: {name: small, doc: "One launch: a block counts all routes, then places and copies its own rows."}
  61: {name: large, doc: "Sorts in two launches, and copies in a third, a piece of a row to a wave."}
  62: {name: large_scan, doc: "The same, with a further launch that sums the blocks' counts."}
