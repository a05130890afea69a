// The stable counting sort that groups routes by expert.
//
// Routes are cut into consecutive shares, one a block, and a share into parts, one a wave. A
// route's rank among those of its expert is the sum of three counts of that expert's routes:
//
//   in earlier shares    recounted, or read from a table that an earlier launch wrote (see Way)
//   in earlier parts     from a histogram for each wave
//   earlier in its part  from a cursor that the wave advances, and a vote among its lanes
//
// Atomics only ever add up integers, so their order leaves no trace. Every block also learns every
// expert's total, and with it the whole layout: no block waits for another, and all can help to
// write the padding. There are at most as many shares as cores, so time and workspace are linear
// in routes and in experts.
//
// An op writes one kernel, which calls grid::take_turn(), constructs a Sort and calls `place`, and
// registers it with RegisterSort.
#pragma once

#include "op_kernel/kernel_table.h"
#include "op_kernel/platform/counting.h"
#include "op_kernel/platform/loops.h"
#include "op_kernel/routing/routes.h"
#include "tiling/routing/sort.h"

namespace tilemoe::sorting {

// The grid calls `work(i)` for each i in [begin, end).
template <class Work>
__device__ void for_range(uint32_t begin, uint32_t end, Work work) {
  for (const uint32_t i : Stride<uint32_t>{begin + grid::thread(), end, grid::threads()})
    work(static_cast<int32_t>(i));
}

// The block zeroes `count` counts in shared memory, a multiple of 4, and synchronises.
__device__ inline void clear(int32_t* counts, int count) {
  for (const int i : block::by_thread(count / 4)) reinterpret_cast<Word*>(counts)[i] = Word{};
  block::sync();
}

// The block calls `emit(i, value(0) + … + value(i - 1))` for each i below `count`, and returns the
// sum of all values after a barrier.
template <class Value, class Emit>
__device__ int32_t prefix_sums(const Tiling& tiling, int count, Value value, Emit emit) {
  int32_t* wave_sums = block::shared(tiling.wave_sums);
  int32_t total = 0;
  for (const int first : Stride<int>{0, count, block::threads()}) {
    const int i = first + block::thread();
    const int32_t mine = i < count ? value(i) : 0;
    const int32_t through_mine = i - wave::lane() < count ? wave::inclusive_sum(mine) : 0;
    if (wave::lane() == wave::kSize - 1) wave_sums[wave::index()] = through_mine;
    block::sync();
    const int32_t wave_sum = wave::lane() < wave::count() ? wave_sums[wave::lane()] : 0;
    const int32_t earlier_waves = wave::total(wave::lane() < wave::index() ? wave_sum : 0);
    if (i < count) emit(i, total + earlier_waves + (through_mine - mine));
    total += wave::total(wave_sum);
    block::sync();
  }
  return total;
}

__device__ inline Span all_routes(const Tiling& tiling) {
  return {0, static_cast<uint32_t>(tiling.routes.total)};
}

__device__ inline Span block_share(const Tiling& tiling) {
  return all_routes(tiling).piece(block::index(), tiling.table_rows, tiling.routes.per_block);
}

// The positions of one expert's routes.
struct Run {
  int32_t start;
  int32_t count;
};

class Sort {
 public:
  // All threads of the block find the layout together.
  __device__ Sort(const Tiling& tiling, const Routes& routes, std::byte* workspace)
      : tiling_(tiling),
        part_(tiling, routes,
              block_share(tiling).piece(ranker(), tiling.rankers, tiling.per_ranker), 0, 1),
        starts_(block::shared(tiling.starts)),
        counts_(block::shared(tiling.counts)) {
    if (tiling.way == Way::kRecount) {
      recount(routes);
    } else {
      read_table(tiling.table.in(workspace));
    }
    // A part's counts go to the cursors of the next wave, which starts after them.
    if (ranker() + 1 < tiling.rankers) {
      part_([&](uint32_t /*route*/, int expert) {
        if (expert != kUnrouted) atomic::add(&cursors(ranker() + 1)[expert], 1);
      });
    }
    block::sync();
    if (tiling.rankers > 1) accumulate_cursors();
    size_ = prefix_sums(
        tiling, tiling.experts, [&](int e) { return tiling.block_size.round_up(counts_[e]); },
        [&](int e, int32_t start) { starts_[e] = start; });
  }

  // The positions in use, padding included.
  __device__ int32_t size() const { return size_; }
  __device__ Run run(int expert) const { return {starts_[expert], counts_[expert]}; }

  // Calls `routed(route, expert, rank)` or `unrouted(route)` once for each route, somewhere in the
  // grid. A route's position is run(expert).start + rank. It lies in that run even if the ids have
  // changed since they were counted, as those in a window can when a late peer writes after a
  // timeout.
  template <class Routed, class Unrouted>
  __device__ void place(Routed routed, Unrouted unrouted) const {
    part_([&](uint32_t route, int expert) {
      int32_t* cursor = cursors(ranker());
      const int32_t first_rank = expert == kUnrouted ? 0 : cursor[expert];
      const wave::Mask peers = wave::match_low_bits(expert - kUnrouted, tiling_.expert_bits);
      const int below = count_bits(peers & ((wave::Mask{1} << wave::lane()) - 1));
      const int32_t counted = expert == kUnrouted ? 0 : counts_[expert];
      wave::sync();
      if (expert != kUnrouted && below == 0) cursor[expert] = first_rank + count_bits(peers);
      if (first_rank + below < counted) {
        routed(static_cast<int32_t>(route), expert, first_rank + below);
      } else if (route < part_.end()) {
        unrouted(static_cast<int32_t>(route));
      }
      wave::sync();
    });
  }

  template <class Routed>
  __device__ void place(Routed routed) const {
    place(routed, [](int32_t /*route*/) {});
  }

  // Calls `fill(position)` once for each position below `capacity` that no route takes.
  template <class Fill>
  __device__ void pad(int32_t capacity, Fill fill) const {
    for (const int expert : grid::by_wave(tiling_.experts)) {
      const auto [start, count] = run(expert);
      for (const int i : wave::by_lane(tiling_.block_size.round_up(count) - count))
        fill(start + count + i);
    }
    for_range(size_, capacity, fill);
  }

 private:
  // Which part of the block's share this wave ranks. The last waves take the first parts, since all
  // other work goes to the first waves.
  __device__ static int ranker() { return wave::count() - 1 - wave::index(); }

  __device__ int32_t* cursors(int ranker) const { return counts_ + (1 + ranker) * tiling_.pitch; }
  __device__ void clear_counts() const { clear(counts_, (1 + tiling_.rankers) * tiling_.pitch); }

  // This and read_table put each expert's total in counts_, and its routes in earlier shares in
  // cursors(0).
  __device__ void recount(const Routes& routes) const {
    const Walk everything(tiling_, routes, all_routes(tiling_), wave::index(), wave::count());
    const uint32_t share_begin = block_share(tiling_).begin;
    clear_counts();
    everything([&](uint32_t route, int expert) {
      if (expert == kUnrouted) return;
      atomic::add(&counts_[expert], 1);
      if (route < share_begin) atomic::add(&cursors(0)[expert], 1);
    });
  }

  __device__ void read_table(const int32_t* table) const {
    const int rows = tiling_.table_rows;
    clear_counts();
    if (tiling_.way == Way::kScan) {
      for (const int expert : block::by_thread(tiling_.experts)) {
        counts_[expert] = table[rows * tiling_.pitch + expert];
        cursors(0)[expert] = table[least(block::index(), rows) * tiling_.pitch + expert];
      }
      return;
    }
    // A thread sums one word of counts over a band of rows.
    const Divisor& words = tiling_.row_words;
    for (const int item : block::by_thread(ceil_div(rows, kBandRows) * words.value)) {
      const int word = words.remainder(item);
      const int first = words.quotient(item) * kBandRows;
      Word loaded[kBandRows];
      TILEMOE_UNROLL
      for (int i = 0; i < kBandRows; ++i) {
        const uint32_t at = least(first + i, rows - 1) * words.value + word;
        loaded[i] = reinterpret_cast<const Word*>(table)[at];
      }
      TILEMOE_UNROLL
      for (int part = 0; part < 4; ++part) {
        int32_t all = 0;
        int32_t earlier = 0;
        TILEMOE_UNROLL
        for (int i = 0; i < kBandRows; ++i) {
          if (first + i < rows) all += static_cast<int32_t>(loaded[i].parts[part]);
          if (first + i < block::index()) earlier = all;
        }
        atomic::add(&counts_[word * 4 + part], all);
        atomic::add(&cursors(0)[word * 4 + part], earlier);
      }
    }
  }

  // Prefix-sums each expert's cursors over the parts. The block's last threads do this, while the
  // first go on to find the starts.
  __device__ void accumulate_cursors() const {
    constexpr int kMost = kThreads / wave::kSize;
    const int from_last = block::threads() - 1 - block::thread();
    for (const int e : Stride<int>{from_last, tiling_.experts, block::threads()}) {
      int32_t sums[kMost];
      TILEMOE_UNROLL
      for (int i = 0; i < kMost; ++i) sums[i] = i < tiling_.rankers ? cursors(i)[e] : 0;
      TILEMOE_UNROLL
      for (int i = 1; i < kMost; ++i) {
        sums[i] += sums[i - 1];
        if (i < tiling_.rankers) cursors(i)[e] = sums[i];
      }
    }
  }

  const Tiling& tiling_;
  const Walk part_;
  int32_t* starts_;
  int32_t* counts_;
  int32_t size_;
};

// Stage kCount: each block writes its share's counts to its row of the table.
__device__ inline void count_share(const Tiling& tiling, const Routes& routes,
                                   std::byte* workspace) {
  const Walk share(tiling, routes, block_share(tiling), wave::index(), wave::count());
  int32_t* counts = block::shared(tiling.starts);
  clear(counts, tiling.pitch);
  share([&](uint32_t /*route*/, int expert) {
    if (expert != kUnrouted) atomic::add(&counts[expert], 1);
  });
  block::sync();
  int32_t* row = tiling.table.in(workspace) + block::index() * tiling.pitch;
  for (const int i : block::by_thread(tiling.pitch)) row[i] = counts[i];
}

// Stage kScan: each row of the table becomes the sum of those above it, and a further row the sum
// of all. A lane takes a column, and a wave a band of rows.
__device__ inline void scan_table(const Tiling& tiling, std::byte* workspace) {
  const int column = block::index() * wave::kSize + wave::lane();
  const int rows = column < tiling.pitch ? tiling.table_rows : 0;
  const int band = ceil_div(tiling.table_rows, wave::count());
  const int first = wave::index() * band;
  const int end = least(first + band, rows);
  const auto cell = [&](int row) {
    return tiling.table.in(workspace) + row * tiling.pitch + column;
  };

  int32_t* band_sums = block::shared(tiling.wave_sums);
  int32_t sum = 0;
  for (int row = first; row < end; ++row) sum += *cell(row);
  band_sums[block::thread()] = sum;
  block::sync();
  int32_t above = 0;
  for (int other = 0; other < wave::index(); ++other)
    above += band_sums[other * wave::kSize + wave::lane()];
  for (int row = first; row < end; ++row) {
    const int32_t count = *cell(row);
    *cell(row) = above;
    above += count;
  }
  if (first < end && end == rows) *cell(rows) = above;
}

// The first two stages, for an op whose tiling has a member `sort`. Input derives from Routes, and
// finds them in the op's arguments.
template <class Tensors, class OpTiling, class Input>
TILEMOE_KERNEL(kThreads)
void count(TILEMOE_IN Tensors t, TILEMOE_IN OpTiling tiling, TILEMOE_IN Context context) {
  grid::take_turn();
  count_share(tiling.sort, Input(t, tiling), context.workspace);
}

template <class Tensors, class OpTiling>
TILEMOE_KERNEL(kThreads)
void scan(TILEMOE_IN Tensors /*t*/, TILEMOE_IN OpTiling tiling, TILEMOE_IN Context context) {
  // It does not let the next launch start early: with this one's few blocks still resident, the
  // next one's would be spread unevenly over the cores.
  grid::await_previous();
  scan_table(tiling.sort, context.workspace);
}

// Registers the sort's stages under an op's three keys, with the op's kernel as the last.
template <class Tensors, class OpTiling, class Input>
struct RegisterSort {
  RegisterSort(const char* op, int32_t first_key, const void* place) {
    for (int32_t key = first_key; key <= first_key + static_cast<int32_t>(Way::kScan); ++key) {
      RegisterEarlyKernels(op, {
                                   {key, kernel_entry<count<Tensors, OpTiling, Input>>(), kCount},
                                   {key, kernel_entry<scan<Tensors, OpTiling>>(), kScan},
                                   {key, place, kPlace},
                               });
    }
  }
};

}  // namespace tilemoe::sorting
