// The spare producer warp of the weight gradient's GEMM, which computes its TokenSums. The bits are
// those of the launch that would otherwise do so.
#pragma once

#include "op_kernel/gemm/columns.h"
#include "op_kernel/gemm/sm90/pipeline.h"
#include "op_kernel/platform/bulk_store.h"
#include "op_kernel/rows.h"
#include "tiling/gemm/weight_gradient.h"

namespace tilemoe::gemm {

// It takes a piece of a token's columns at a time. A single warp has too few loads in flight for
// memory, so it fetches the next piece into L2 meanwhile.
template <class T>
__device__ void sum_tokens(const KernelArgs& args, const TokenSums& sums) {
  constexpr int kRowsInFlight = 8;
  constexpr int kPieceWords = 4 * wave::kSize;
  const Route last = args.last_route();
  const int choices = last.choice + 1;
  const int words = sums.columns / kVector;
  const auto rows_of = [&](int token) { return args.view(sums.in).at<const Word>(token); };
  // Returns which of the token's routes have an expert.
  const auto prefetch = [&](int token, int start) {
    const int choice = wave::lane();
    const bool routed = token <= last.token && choice < choices &&
                        args.route_weight(token * choices + choice).routed;
    if (routed) {
      hopper::bulk_prefetch(
          reinterpret_cast<const std::byte*>(rows_of(token) + choice * words + start),
          least(words - start, kPieceWords) * sizeof(Word));
    }
    return static_cast<uint32_t>(wave::ballot(routed));
  };
  grid::await_previous();
  uint32_t next = prefetch(block::index(), 0);
  for (const int token : Stride<int>{block::index(), last.token + 1, block::count()}) {
    for (const int start : Stride<int>{0, words, kPieceWords}) {
      const uint32_t routed = next;
      const int end = least(start + kPieceWords, words);
      next = prefetch(end < words ? token : token + block::count(), end < words ? end : 0);
      const Word* rows = rows_of(token);
      for (const int word : Stride<int>{start + wave::lane(), end, wave::kSize}) {
        Floats<T> sum{};
        for (const int first : Stride<int>{0, choices, kRowsInFlight}) {
          Word terms[kRowsInFlight] = {};
          TILEMOE_UNROLL
          for (int i = 0; i < kRowsInFlight; ++i) {
            if ((routed >> first >> i & 1) != 0)
              terms[i] = load_once(rows + (first + i) * words + word);
          }
          TILEMOE_UNROLL
          for (const Word& term : terms) sum.add_scaled(1, Floats<T>::unpack(term));
        }
        write_word(args.view(sums.out).at<uint16_t>(token) + word * kVector, kVector, sum.pack());
      }
    }
  }
}

}  // namespace tilemoe::gemm
