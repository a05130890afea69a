// What a GEMM's kernel receives, and what it keeps in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tiling/gemm/desc.h"
#include "tiling/gemm/schedule.h"
#include "tiling/platform.h"

namespace tilemoe::gemm {

// What a GEMM may do before its PDL wait, while the previous launch still runs.
enum class PdlPrefetch : int32_t {
  kNothing,     // The previous launch is the caller's, which may still use the workspace.
  kTensorMaps,  // The schedule is not yet written. The GEMM may write its TMA descriptors.
  kWeights,     // It writes only A. The GEMM may also read the schedule, and fetch B.
};

// Which row tiles two chained GEMMs overlap on; see sm90/chain.h.
struct Links {
  int32_t row_tiles;   // The first so many,
  int32_t positions;   // as far as they lie within the first so many of the schedule's order.
  int32_t work_tiles;  // Those that the first GEMM has in a row tile.
};

// What each block asks L2 to fetch; see sm90/l2_hints.h.
struct L2Hints {
  int32_t first_bytes;
  int32_t next_bytes;
  Operand next_b;
};

struct GemmParams {
  GemmDesc desc;
  Matrix a;           // As it lies in memory. The kernel quantises one that lacks desc.a's scales.
  Matrix d;           // A GEMM that saves z has no scales of D, and finds z in their place.
  int32_t row_bytes;  // Of B, and of A as the MMAs take it.
  int32_t k_blocks;
  int32_t tile_columns;       // Of D.
  int32_t work_columns;       // The same, or with Config::strips a multiple of it.
  int32_t work_per_row_tile;  // Those across D, times the splits; or if paired, their pairs.
  Links links;
  L2Hints hints;
  PdlPrefetch prefetch;
  bool paired;  // Whether the blocks are in clusters of two, which share B.
  bool slabs;   // Whether it goes down all row tiles for each tile of columns; see slabs.h.
  bool brief;   // Whether it ends before the next launch could be ready, and so admits it early.
  bool plain;   // Whether desc.is_plain_swiglu(), and D has no scales.
  bool usual;   // Whether desc.has_usual_activation(), and D has A's dtype.
  bool a_in_order;  // Whether a tile's rows of A have consecutive numbers, and a map is free.
  bool d_in_order;  // Whether those of D have, and the epilogue needs nothing else of them or of B.
};

// A block's unit of work: a row tile by GemmParams::work_columns, over one split of k.
struct WorkTile {
  RowTile tile;
  int32_t column;  // The first.
  int32_t split;
  bool multicast;     // Whether the cluster's other block has the same B, so that each loads half.
  int32_t link = -1;  // If the row tile is chained, its number; see sm90/chain.h.

  // Whether it goes through the pipeline. A block with no rows still loads its half.
  constexpr bool has_stages() const { return tile.rows > 0 || multicast; }
};

// What the epilogue needs to know of one row of D. With GemmParams::d_in_order only `values` is
// set.
struct OutputRow {
  std::byte* values;  // Null past the tile's last row.
  float* scales;
  float weight;   // The route's.
  int32_t route;  // Only while the others are loaded.
};

// TMA and wgmma need a stage to start at a multiple of this, the period of the 128-byte swizzle.
inline constexpr int32_t kStageAlignment = 1024;

// A warp-specialised block prepares the next work tile while it computes this one, and so has this
// many slots for all that belongs to a work tile. Other blocks have one.
inline constexpr int32_t kTileSlots = 2;

// The mbarriers of a warp-specialised block, besides two for each stage.
inline constexpr int32_t kTileBarriers = 3 * kTileSlots + 5;

inline constexpr int32_t kLargestRecordBytes = Packing{WeightFormat::kFp8, 32}.record_bytes();

// A block's shared memory. It starts with the pipeline's stages, whose every k-block has A's rows
// and then B's. A warp-specialised block has slack to align them, and after them the scratch in
// which it builds tensor maps. If its B is packed, its stages hold only A, and B is in `panels`.
struct SharedLayout {
  int32_t stages;
  Region<float> scales;              // [stages' k-blocks, Config::stage_scales()]
  Region<const std::byte*> sources;  // [rows + B rows]: where each lies in global memory
  Region<OutputRow> rows;            // [slots, rows]
  Region<float> factors;             // [slots, B rows]: B's scales by row
  Region<float> biases;              // [slots, B rows]
  Region<float> smooth;              // [slots, B rows]

  // Only if warp specialised.
  Region<WorkTile> work;      // [slots]
  Region<float> acc;          // [slots, rows, Config::acc_pitch()], if A and B are swapped
  Region<int32_t> drawn;      // The next work tile's number, from a cluster's first block.
  Region<uint64_t> barriers;  // [kTileBarriers + 2 × stages]
  Region<std::byte> panels;   // [stages, B rows / kPanelRows, panel_pitch]
  int32_t panel_pitch;        // A stage's records, and a trailer.

  // Only for a packed B in a portable kernel, on a chip without unaligned loads.
  Region<std::byte> realigned;  // [waves, kLargestRecordBytes]
};

// The size and the alignment of a tensor map, and how many a block has. The first is for B, and the
// second for its ups if those are interleaved, or else for A.
inline constexpr int32_t kTensorMapBytes = sizeof(TensorMap);
inline constexpr int32_t kTensorMapsPerBlock = 2;

// How TMA fetches B.
struct TmaParams {
  Region<std::byte> maps;  // [blocks, kTensorMapsPerBlock] in the workspace, with slack to align
  TensorMap blank;         // What each of those starts as.
  bool evict_first;        // Whether B is the first to leave L2.
};

struct Tiling {
  Schedule schedule;
  GemmParams gemm;
  SharedLayout shared;
  TmaParams tma;
  int32_t xcds;
};

}  // namespace tilemoe::gemm
