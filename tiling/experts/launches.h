// The launches around an expert op's GEMMs: their stages, and the tiling struct of each.
// problem.h gives their order.
#pragma once

#include <cstdint>

#include "tiling/gemm/configs.h"
#include "tiling/gemm/format.h"
#include "tiling/gemm/schedule.h"
#include "tiling/routing/router.h"
#include "tiling/routing/sort.h"
#include "tiling/routing/stream.h"

namespace tilemoe::experts {

// The sort's stages come first, and the GEMM's last.
enum Stage : int32_t {
  kUnsort = sorting::kStages,
  kChoose,
  kChooseAndPlace,
  kChooseGeneral,
  kChooseGeneralAndPlace,
  kCut,
  kQuantize,
  kSumFp16,
  kSumBf16,
  kSumManyFp16,
  kSumManyBf16,
  kSumIdentityFp16,
  kSumIdentityBf16,
  kSumDiscardingFp16,
  kSumDiscardingBf16,
  kSumSparseFp16,
  kSumSparseBf16,
  kSumSlabsFp16,
  kSumSlabsBf16,
  kSumSplits,
  kMarkRoutes,

  // For training; see training.h.
  kWiden,
  kWidenPacked,
  kActivate,
  kActivateBackward,
  kGemmActivateBackwardFp16,
  kGemmActivateBackwardBf16,
  kFinishRoutes,
  kSumColumns,
};
static_assert(int32_t{kSumColumns} < int32_t{gemm::kGemm});

// The most threads in a block of kUnsort, kCut, kMarkRoutes, kQuantize or kSumColumns.
inline constexpr int32_t kHelperThreads = 1024;

// The threads in a block of kQuantize whose waves each take a piece of a row.
inline constexpr int32_t kPieceThreads = 128;

// In the kSumMany stages a lane has one word of this many rows in flight.
inline constexpr int32_t kManyRows = streaming::kSumRows * streaming::kSumDepth;

// In the kSumSparse stages a lane sums this many words of a token, for one look at its routes.
inline constexpr int32_t kSparseSumWords = 4 * streaming::kSumDepth;

// The inputs of topk_route. All but the first two are for the general router.
struct Logits {
  gemm::Operand values;
  gemm::Operand bias;
  gemm::Operand expert_scale;
  gemm::Operand given_ids;
  gemm::Operand token_ids;
  gemm::Operand padding;
  gemm::Operand num_tokens;
};

struct Choice {
  router::Tiling router;
  Logits logits;
};

// The lists that moe_sorting writes.
struct Lists {
  gemm::Operand routes;
  gemm::Operand weights;
  gemm::Operand experts;
  gemm::Operand length;
  int32_t capacity;
  Divisor block_size;
};

// For all launches that make the schedule.
struct ScheduleTiling {
  gemm::Schedule schedule;
  sorting::Tiling sort;
  Choice choice;
  Lists lists;
};

struct QuantizeTiling {
  gemm::Schedule schedule;
  gemm::Operand in;
  gemm::Operand smooth;  // [expert, column] factors
  gemm::Matrix out;
  int32_t columns;
  bool per_route;      // Otherwise there is a row for each token.
  bool by_tile;        // Whether the row tiles say which routes there are, and their experts.
  bool between_gemms;  // Whether it quantises h, and not x.
  bool beside_sort;    // Whether it quantises x while the launch before makes the schedule.
  bool by_pieces;      // Whether a wave may take a piece of a row, and not a block the whole.
  Divisor pieces;      // Of a row.
};

struct SumTiling {
  gemm::Schedule schedule;
  gemm::Operand in;
  gemm::Operand out;
  bool weighted;  // Whether each row is multiplied by its route's weight.
  streaming::SumTiling rows;
  gemm::Operand x;           // What identity experts give,
  int32_t identity_experts;  // and how many ids are theirs.
};

// A block of a kSumSlabs stage is one wave, which sums one slab of a few tokens.
struct SlabSumTiling {
  gemm::Schedule schedule;
  gemm::Operand in;  // Sorted.
  gemm::Operand out;
  bool weighted;
  int32_t columns;
  int32_t block_tokens;
  Divisor slab_blocks;
};

}  // namespace tilemoe::experts
