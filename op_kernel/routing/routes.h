// Reading routes: ids of either width and any strides, through an optional map or mask.
#pragma once

#include "op_kernel/platform/loops.h"
#include "tiling/arguments.h"
#include "tiling/routing/sort.h"

namespace tilemoe::sorting {

inline constexpr int kUnrouted = -1;

// The ranks that received rows came from. With them, each pair of an expert and a rank is sorted as
// an expert of its own, number expert × ranks + rank.
struct Origins {
  const int32_t* of_row = nullptr;  // rank × per_rank + token. Any other value unroutes the row.
  Divisor per_rank{};
  uint32_t ranks = 0;
  uint32_t live_routes = 0;  // Later ones are unrouted.
};

// Route i is element i of the ids in row-major order. It is unrouted if its id is outside
// [0, experts), before or after the map, or is masked.
struct Routes {
  Strided<const void> ids;
  const int32_t* map = nullptr;   // If given, renames each expert.
  const int32_t* mask = nullptr;  // If given, 0 for each expert to leave out.
  Origins origins{};
};

// Routes [begin, end). Unsigned, so that a loop may step past the largest int32.
struct Span {
  uint32_t begin;
  uint32_t end;

  // Piece `index` of the `count` pieces of `size` that cover it; empty if there is no such piece.
  __device__ Span piece(int index, int count, uint32_t size) const {
    const uint32_t first = index < count ? begin + index * size : end;
    return {first, least(first + size, end)};
  }
};

// Iterates one wave over a span of routes, as number `turn` of `waves` that take kStep routes in
// turn. The loads are software-pipelined: the first ids are requested on construction, and later
// ones an iteration before they are needed.
class Walk {
 public:
  __device__ Walk(const Tiling& tiling, const Routes& routes, Span span, int turn, int waves)
      : tiling_(tiling),
        routes_(routes),
        begin_(span.begin + turn * kStep),
        end_(span.end),
        stride_(waves * kStep),
        first_(load(begin_)) {}

  // Calls `visit(route, expert)` in order, in all lanes together. In a lane that is past the end,
  // the expert is kUnrouted.
  template <class Visit>
  __device__ void operator()(Visit visit) const {
    Step next = first_;
    for (const uint32_t base : Stride<uint32_t>{begin_, end_, stride_}) {
      const Step step = next;
      next = load(base + stride_);
      TILEMOE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        const uint32_t route = base + i * wave::kSize + wave::lane();
        if (base + i * wave::kSize < end_) visit(route, expert_of(route, step.ids[i]));
      }
    }
  }

  __device__ uint32_t end() const { return end_; }

 private:
  static constexpr int kDepth = 2;
  static constexpr int kStep = kDepth * wave::kSize;

  struct Id {
    uint32_t low = ~0U;
    uint32_t high = 0;
    uint32_t origin = 0;
  };

  struct Step {
    Id ids[kDepth];
  };

  // Ids are addressed as 32-bit words, so that one short path serves both widths.
  __device__ Step load(uint32_t base) const {
    Step step;
    if (base >= end_) return step;
    const Strided<const void>& ids = routes_.ids;
    const int words = tiling_.wide_ids ? 2 : 1;
    const int64_t per_route = ids.column_stride * words;
    const int64_t per_row = ids.row_stride * words - per_route * tiling_.columns.value;
    TILEMOE_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      const uint32_t route = base + i * wave::kSize + wave::lane();
      if (route >= end_) continue;
      const uint32_t row = tiling_.columns.quotient(static_cast<int32_t>(route));
      const uint32_t* id =
          static_cast<const uint32_t*>(ids.data) + (route * per_route + row * per_row);
      step.ids[i].low = id[0];
      if (tiling_.wide_ids) step.ids[i].high = id[1];
      if (routes_.origins.of_row != nullptr) step.ids[i].origin = routes_.origins.of_row[row];
    }
    return step;
  }

  __device__ int expert_of(uint32_t route, Id id) const {
    const auto experts = static_cast<uint32_t>(tiling_.experts);
    uint32_t expert = id.high == 0 ? id.low : experts;
    if (routes_.map != nullptr && expert < experts) expert = routes_.map[expert];
    if (routes_.mask != nullptr && expert < experts && routes_.mask[expert] == 0) expert = experts;
    if (const Origins& origins = routes_.origins; origins.of_row != nullptr && expert < experts) {
      const bool live =
          route < origins.live_routes && id.origin < origins.ranks * origins.per_rank.value;
      const int32_t rank = origins.per_rank.quotient(static_cast<int32_t>(id.origin));
      expert = live ? expert * origins.ranks + rank : experts;
    }
    return expert < experts ? static_cast<int>(expert) : kUnrouted;
  }

  const Tiling& tiling_;
  const Routes routes_;
  const uint32_t begin_;
  const uint32_t end_;
  const int stride_;
  const Step first_;
};

}  // namespace tilemoe::sorting
