// The tiling that all expert ops share. A call is some of these launches, in this order:
//
//   choose     each token's experts, from logits. For a few tokens the next launch does it.
//   schedule   cut each expert's routes into tiles of rows: by sorting ids, or from counts
//   quantize   x, if the weights have 8 bits and it has 16
//   multiply   gather a tile's rows of x, multiply by w1, activate, and write h
//   quantize   h, if the tiles are too narrow for the last launch to have done it
//   multiply   h by w2, and write a row of y for each route
//   sum        each token's rows of y, weighted, in the order of its choices; or a product's slices
//
// Route r is choice r % K of token r / K. Rows of h and y lie by route, so nothing is padded, and
// only the schedule knows the sorted order.
#pragma once

#include <cstdint>

#include "tiling/gemm/configs.h"
#include "tiling/gemm/operand.h"
#include "tiling/routing/router.h"
#include "tiling/routing/sort.h"
#include "tiling/routing/stream.h"

namespace tilemoe::experts {

enum Stage : int32_t {
  kUnsort = sorting::kStages,
  kChoose,
  kChooseAndPlace,
  kCut,
  kQuantize,
  kGemm,
  kSumFp16,
  kSumBf16,
  kSumManyFp16,
  kSumManyBf16,
  kGemmScaled,  // kHopperWide in 8 bits, which needs its registers laid out otherwise.
  kSumSplits,
};

// The most in a block of kUnsort, kCut or kQuantize.
inline constexpr int32_t kHelperThreads = 1024;

// A block of kQuantize has this many if its waves take pieces.
inline constexpr int32_t kPieceThreads = 128;

// The kSumMany stages have one word of this many rows in flight.
inline constexpr int32_t kManyRows = streaming::kSumRows * streaming::kSumDepth;

// Where the routes come from.
enum class Source : int32_t {
  kDense,   // Every token goes to the one expert.
  kIds,     // Top-k ids.
  kLogits,  // A router's, which kChoose turns into ids.
  kLists,   // moe_sorting's lists, which kUnsort turns back into ids.
  kPadded,  // Counts. Expert e has the first routes of "token" e,
  kPacked,  // or those after expert e - 1's.
};

constexpr bool has_ids(Source source) {
  return source == Source::kIds || source == Source::kLogits || source == Source::kLists;
}

// Positions [first, first + rows) of the schedule's order.
struct alignas(16) Tile {
  int32_t expert;
  int32_t first;
  int32_t rows;
};

struct alignas(8) RouteWeight {
  float weight;
  bool routed;
};

struct Routing {
  Source source;
  Operand ids;  // By route; or for kPadded and kPacked, the counts.
  Operand weights;
  Operand map;
};

// Both in float32.
struct Logits {
  Operand values;
  Operand bias;  // Which, as in biased_grouped_topk, steers the choice and not the weights.
};

struct Choice {
  Logits logits;
  router::Tiling router;
  bool small_groups;
};

// As moe_sorting writes them.
struct Lists {
  Operand routes;
  Operand weights;
  Operand experts;
  Operand length;
  int32_t capacity;
  Divisor block_size;
};

// AMD's kernels have no scalar registers to spare for reading ids.
constexpr bool allows_single_token(int32_t wave) { return wave == 32; }

struct Schedule {
  Routing routing;
  int32_t experts;
  int32_t named_experts;  // By the ids, before any map.
  int32_t tokens;
  int32_t chunk_tokens;  // Those that one round of the launches takes.
  Divisor choices;
  Divisor tile_rows;
  bool single_token;  // Whether each is a tile, with no sort. So it is for a single token.

  // In the workspace.
  Region<int32_t> tile_count;
  Region<int32_t> tile_counters;  // For each product, the items that Hopper's blocks have drawn.
  Region<Tile> tiles;
  Region<int32_t> order;              // The route at each position, if there are ids.
  Region<RouteWeight> route_weights;  // By route, likewise.
};

// Rows by route. In 8 bits they have a scale for each kGroupColumns columns, or one for all.
struct Scaled {
  Operand values;
  Operand scales;
};

struct Quantization {
  Operand in;
  Operand smooth;  // [expert, column] factors
  Scaled out;
  int32_t columns;
  bool per_route;  // Otherwise once a token.
  bool per_group;  // Otherwise one scale a row.
  bool by_tile;    // Whether the tiles say which routes there are, and their experts.
  bool by_pieces;  // Whether a wave may take a piece of a row, and not a block the whole.
  Divisor pieces;  // Of a row.
};

enum class Function : int32_t { kNone, kSilu, kGelu, kGeluTanh, kRelu2, kClampedSwiglu };

struct Activation {
  Function function = Function::kNone;
  float alpha = 0;
  float limit = 0;
};

// Which rows of the weights are a column's gate and up.
enum class Gate : int32_t { kNone, kHalves, kInterleaved };

// The weights of one product, and what follows it.
struct GemmDesc {
  Operand weights;
  Operand scales;  // By row, or with block_scales by (row / kGroupColumns, column / kGroupColumns).
  Operand bias;
  Operand smooth;  // [expert, column] factors of the result
  int32_t k;
  int32_t columns;  // Of the result.
  Gate gate = Gate::kNone;
  Activation activation;
  bool block_scales = false;
  bool shuffled = false;  // As by AITER's shuffle_weight.
  bool weighted = false;  // Whether the route's weight multiplies what the activation takes.

  // The depth is cut into 2^slice_bits slices of whole steps, for more blocks to share. Only a
  // problem's one layer can be, in 8 bits on the portable keys, with float32 results and no bias or
  // activation. The slices' results lie side by side in a row.
  int32_t split_bits = 0;

  // The rows of the weights for each column.
  constexpr int32_t parts() const { return gate == Gate::kNone ? 1 : 2; }
  constexpr int32_t row_bytes() const { return k * weights.itemsize; }
  constexpr int32_t k_blocks() const { return ceil_div(row_bytes(), kKBlockBytes); }
  constexpr int32_t splits() const { return 1 << split_bits; }
};

// What a product may start on while the launch before it still runs. It goes by how many launches
// separate it from the caller's, and from the one that writes the schedule.
enum class PdlPrefetch : int32_t { kNothing, kTensorMaps, kWeights };

struct GemmParams {
  Scaled in;
  GemmDesc desc;
  Scaled out;
  int32_t k_blocks;  // Of kStepBytes along the depth.
  int32_t tile_columns;
  int32_t work_per_tile;  // For each tile of routes: the tiles of columns, times the slices.
  PdlPrefetch prefetch;
};

// A tile of routes by a tile of columns, over a slice of the depth.
struct WorkTile {
  Tile tile;
  int32_t column;  // The first.
  int32_t slice;
};

// What the result's rows need of a route.
struct RowEntry {
  std::byte* out;  // Null past the tile's last row.
  float* out_scales;
  float weight;
};

// A multiplying block's shared memory. It starts with the ring: [stages, rows + channels] steps. On
// Hopper that has room to be aligned, and there are two sets of all from `rows` to `sums`.
struct SharedLayout {
  int32_t stages;
  Region<float> scales;              // [stages, rows + channels / 16]
  Region<const std::byte*> sources;  // [rows + channels]
  Region<RowEntry> rows;             // [rows]
  Region<float> factors;             // [channels]
  Region<float> biases;              // [channels]
  Region<float> smooth;              // [channels]

  // On Hopper.
  Region<WorkTile> items;
  Region<float> acc;          // [rows, sums_pitch], if narrow
  Region<uint64_t> barriers;  // [2 × stages + 8]
  Region<std::byte> maps;     // [blocks, products, 2] in the workspace, with room to be aligned
  TensorMap blank_map;        // What each of those starts as.
  bool evict_first;           // Whether the weights are the first to leave L2.
};

struct Summation {
  Operand in;
  Operand out;
  bool weighted;
  streaming::SumTiling rows;
};

struct Tiling {
  Schedule schedule;
  Choice choice;
  Lists lists;
  sorting::Tiling sort;
  Quantization quantizations[2];  // By the launch's part.
  GemmParams gemms[2];            // Likewise.
  SharedLayout layout;
  Summation sum;
};

// An op, in the family's terms.
struct Problem {
  Routing routing;
  Logits logits;
  router::Problem router;
  Lists lists;
  int64_t tokens;
  int64_t choices = 1;
  int64_t experts = 1;
  int64_t global_experts = 0;  // With a map.
  int64_t expected_routes;     // It steers the choice of a key, and nothing else.

  Scaled x;
  Operand x_smooth;  // [expert, column] factors, applied as x is quantised
  GemmDesc first;
  GemmDesc second;  // It may have no weights.
  Scaled out;
  bool summed = false;  // Whether `out` has a row for each token, and not each route.

  bool fits_hopper = false;
  int64_t max_workspace_bytes = 0;
};

void tile(const Problem& problem, Plan& plan);

}  // namespace tilemoe::experts
