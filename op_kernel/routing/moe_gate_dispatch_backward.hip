// scatter_index is 0 both for a dropped route and for the route in row 0, so that one is sought
// first. It is the earliest route to the lowest expert; with padding, to expert 0, if it has any.
#include "tiling/routing/moe_gate_dispatch_backward.h"

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/math.h"
#include "op_kernel/routing/stream.h"

namespace tilemoe::ops::moe_gate_dispatch_backward {
namespace {

struct Routes {
  const Tensors& t;
  const Tiling& tiling;

  __device__ int32_t expert(int64_t token, int k) const {
    return t.expert_id[token * tiling.sum.topk + k];
  }

  __device__ int32_t row(int64_t token, int k) const {
    return t.scatter_index[k * tiling.sum.tokens + token];
  }

  // The route with the largest claim has row 0. 0 is no claim.
  __device__ uint64_t claim(int64_t token, int k) const {
    const auto its_expert = static_cast<uint32_t>(expert(token, k));
    if (tiling.padded && its_expert != 0) return 0;
    const int64_t turn =
        tiling.padded ? k * tiling.sum.tokens + token : token * tiling.sum.topk + k;
    return ~(uint64_t{its_expert} << 32 | static_cast<uint64_t>(turn));
  }

  // Never 0. A wave collective.
  __device__ uint64_t largest_claim(std::byte* workspace) const {
    return greatest<uint64_t>(wave::max(tiling.claims.in(workspace)[wave::lane() % kSearchers]), 1);
  }

  __device__ bool kept(int64_t token, int k, uint64_t largest) const {
    return row(token, k) != 0 || claim(token, k) == largest;
  }
};

TILEMOE_KERNEL(streaming::kThreads)
void search(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  for (const int searcher : grid::by_wave(kSearchers)) {
    const int64_t first = searcher * wave::kSize + wave::lane();
    uint64_t largest = 0;
    for (const int64_t token :
         Stride<int64_t>{first, tiling.sum.tokens, kSearchers * wave::kSize}) {
      for (const int k : one_by_one(tiling.sum.topk))
        largest = greatest(largest, Routes{t, tiling}.claim(token, k));
    }
    largest = wave::max(largest);
    if (wave::lane() == 0) tiling.claims.in(context.workspace)[searcher] = largest;
  }
}

template <class T>
TILEMOE_KERNEL(streaming::kThreads)
void of_tokens(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Routes routes{t, tiling};
  const uint64_t largest = routes.largest_claim(context.workspace);
  const Rows<const std::byte> grad_y = rows_of(t.grad_y, sizeof(T));
  streaming::sum_rows<T>(
      tiling.sum, rows_of(t.grad_x, sizeof(T)), grad_y.alignment(), [&](int64_t token, int k) {
        const int32_t row = routes.row(token, k);
        const bool adds = row >= 0 && row < tiling.rows && routes.kept(token, k, largest);
        return adds ? streaming::Addend{grad_y[row], 1} : streaming::Addend{};
      });
}

TILEMOE_KERNEL(streaming::kThreads)
void of_logits(TILEMOE_IN Tensors t, TILEMOE_IN Tiling tiling, TILEMOE_IN Context context) {
  const Routes routes{t, tiling};
  const uint64_t largest = routes.largest_claim(context.workspace);
  for (const int64_t token : Stride<int64_t>{grid::wave(), tiling.sum.tokens, grid::waves()}) {
    for (const int expert : wave::by_lane(tiling.experts)) {
      float gradient = 0;
      for (const int k : one_by_one(tiling.sum.topk)) {
        if (routes.expert(token, k) == expert && routes.kept(token, k, largest) &&
            fabsf(t.gate_logits(token, expert)) < INFINITY)
          gradient = t.grad_combine_weights(token, k);
      }
      t.grad_gate_logits[token * tiling.experts + expert] = gradient;
    }
  }
}

template <class T>
RegisterKernels kernels_of(Key key) {
  return {kOp,
          {
              {key, kernel_entry<search>(), kSearch},
              {key, kernel_entry<of_tokens<T>>(), kTokens},
              {key, kernel_entry<of_logits>(), kLogits},
          }};
}

const RegisterKernels kKernels[] = {kernels_of<Half>(kFloat16), kernels_of<BFloat16>(kBFloat16),
                                    kernels_of<float>(kFloat32)};

}  // namespace
}  // namespace tilemoe::ops::moe_gate_dispatch_backward
