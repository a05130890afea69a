op: mask_routes
summary: Keeps a value for each route that has an expert, and gives 0 for the others.
doc: >
  dispatch does this to the weights that it delivers, so their gradient goes through it before a
  combine sums each route's column over the ranks.

types:
  Id: [int32, int64]

inputs:
  values: {type: "float32[T, K]", strided: any, doc: One for each route.}
  topk_ids: {type: "Id[T, K]", strided: any, doc: A negative id is no expert.}

outputs:
  masked: {type: "float32[T, K]", doc: "The values, or 0."}

tiling_keys:
  740: {name: any, doc: A thread takes a route.}
