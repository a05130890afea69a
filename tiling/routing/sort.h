// The tiling of the stable counting sort that groups routes by expert.
// op_kernel/routing/sort.h explains the algorithm.
#pragma once

#include <cstdint>

#include "tiling/arena.h"
#include "tiling/divisor.h"
#include "tiling/plan.h"

namespace tilemoe::sorting {

inline constexpr int32_t kThreads = 512;

// The rows of the table that a thread has in flight while it sums them.
inline constexpr int32_t kBandRows = 8;

// How a block learns the counts of the other blocks' shares of the routes. An op that sorts has one
// tiling key for each, consecutive and in this order.
enum class Way : int32_t {
  kRecount,  // One launch: every block counts all routes itself.
  kTable,    // Two: blocks write their counts to a table, and then each sums all its rows.
  kScan,     // Three: a launch in between sums the table once for all.
};

// An op's own stages start at kStages.
enum Stage : int32_t { kCount, kScan, kPlace, kStages };

struct Problem {
  int64_t rows;  // Of the ids, which are sorted in row-major order.
  int64_t columns;
  int64_t experts;
  bool wide_ids;
  int64_t block_size = 1;    // Each expert's run starts at a multiple of this.
  int64_t fill_bytes = 0;    // What else the placing launch writes, and may want more blocks for.
  bool spare_block = false;  // Whether that launch fills nothing, but has one block for other work.

  // For an op that does more with a block's share if it sorts in one launch: its shares are then
  // whole rows, however short.
  bool recount_whole_rows = false;
};

struct Tiling {
  Way way;
  Shares routes;       // One share a block. Further blocks only help to fill.
  int32_t table_rows;  // The number of shares.
  int32_t rankers;     // The waves of a block that each rank a part of its share,
  int32_t per_ranker;  // and the routes in a part.
  Divisor columns;
  Divisor block_size;
  Divisor row_words;  // pitch / 4
  int32_t experts;
  int32_t expert_bits;  // Enough for an expert or none.
  int32_t pitch;        // Of every array of counts: the experts, rounded up to whole words.
  bool wide_ids;

  Region<int32_t> table;  // [table_rows + 1, pitch], in the workspace

  // In shared memory.
  Region<int32_t> wave_sums;  // [kThreads] for kScan, and a few for prefix sums
  Region<int32_t> starts;     // [pitch]
  Region<int32_t> counts;     // [1 + rankers, pitch]: all routes, then each ranker's cursors
};

// The threads of every block that sorts.
int32_t threads_on(const Platform& platform);

Way best_way(const Problem& problem, const Platform& platform);

// Adds the sort's launches. `shared` holds what the op itself keeps in shared memory while placing.
Tiling add_launches(const Problem& problem, Way way, Plan& plan, Arena shared = Arena(16));

// The same for an op whose three keys from `first_key` are the ways. It picks the key.
Tiling tile(const Problem& problem, int32_t first_key, Plan& plan, Arena shared = Arena(16));

// For a kernel that has other work too, and whose block 0 sorts alone.
Tiling tile_for_one_block(const Problem& problem, const Platform& platform, Arena& shared);

}  // namespace tilemoe::sorting
