// The GEMM's configurations: one row for each tiling key. Tiling and kernels both read this table.
#pragma once

#include <cstdint>
#include <iterator>

#include "tiling/gemm/desc.h"
#include "tiling/platform.h"

namespace tilemoe::gemm {

// An op has those of them that its definition lists with `kernels: experts`.
enum Key : int32_t {
  kNarrow = 500,
  kMedium,
  kWide,
  kHopperNarrow,
  kHopperWide,

  // For packed weights.
  kPackedNarrow,
  kPackedWide,
  kHopperPackedNarrow,
  kHopperPackedMedium,
  kHopperPackedWide,

  kHopperNarrowTransposed,
  kHopperPackedShort,
  kHopperPackedThin,
  kHopperTall,
};

// Which of a key's kernels is its GEMM. Lower stages are left to the launches around it.
enum Stage : int32_t {
  kGemm = 32,
  kGemmTransposed,
  kWeightGradient,  // See weight_gradient.h.

  // Only with Config::saves_z().
  kGemmSaving,
  kGemmSavingTransposed,

  // Only with Config::kernel_per_format. An 8-bit op's first GEMM is the one that quantises its D.
  kGemmSwiglu,
  kGemmSavingSwiglu,
  kGemmTransposedPlain,
  kFirstFp8,
  kFirstFp8Swiglu,
  kSecondFp8,
  kSecondFp8Plain,
  kFirstInt8,
  kSecondInt8,

  // For packed weights and the tall key, by the dtype that is multiplied.
  kGemmBf16,
  kGemmFp16,
  kPackedUsual,  // And on, for each of kUsualWidenings.
};

// Hopper's wide key is a sixth slower if it chooses the format as it runs. So the formats that
// models ship in have kernels of their own.
struct Widening {
  WeightFormat format;
  int32_t groups;  // In a record.
  DType dtype;

  constexpr bool operator==(const Widening&) const = default;
};

inline constexpr Widening kUsualWidenings[] = {
    {WeightFormat::kMxfp4, 2, DType::kBFloat16}, {WeightFormat::kNvfp4, 4, DType::kBFloat16},
    {WeightFormat::kInt4, 2, DType::kBFloat16},  {WeightFormat::kInt4, 1, DType::kBFloat16},
    {WeightFormat::kUint4, 1, DType::kBFloat16}, {WeightFormat::kInt4, 1, DType::kFloat16},
    {WeightFormat::kUint4, 1, DType::kFloat16},
};

// kAny runs op_kernel/gemm/portable, and kSm90 op_kernel/gemm/sm90.
enum class Chip : int32_t { kAny, kSm90 };

// A k-block is this many bytes of each row of A and of B: one row of the 128-byte swizzle.
inline constexpr int32_t kKBlockBytes = 128;

constexpr int32_t k_blocks_in(int32_t row_bytes) { return ceil_div(row_bytes, kKBlockBytes); }

// A portable pipeline's stage has room for a block scale of every so many B rows, in each of so
// many slices of its k-block.
inline constexpr int32_t kBRowsPerScale = 16;
inline constexpr int32_t kScaleSlices = 4;
inline constexpr int32_t kSliceBytes = kKBlockBytes / kScaleSlices;

struct TileShape {
  int32_t rows;    // Of A: routes.
  int32_t b_rows;  // A column of D takes one, or two with a gate.
};

// For a core and a clock.
struct CostRates {
  double multiply_adds;   // In 16 bits.
  double fragment_bytes;  // From shared memory to registers; 0 if the MMAs read it themselves.
  double widened = 0;     // Packed weights.
  double ramp = 0;        // The clocks that a launch loses, beyond what one of small tiles does.
  double l2_bytes = 0;    // If set, in place of the chip's.
};

struct Config {
  Key key;
  Chip chip;
  TileShape tile;
  TileShape wave_tile;
  int32_t partial_rows = 0;  // If set, the MMAs cover a tile's rows in steps of this many.
  int32_t max_stages;
  int32_t stage_k_blocks = 1;
  int32_t register_stages = 1;  // The k-blocks in flight, where they go to registers.

  // Threads that only load, beside the consumer waves of the tile. A kernel that has them is warp
  // specialised and persistent.
  int32_t producer_threads = 0;

  int32_t blocks_per_core;  // The most that a launch has.
  int32_t min_blocks = 1;   // As in __launch_bounds__: those that a core must have registers for.

  bool packed = false;  // Whether it takes packed weights, and no others.
  bool takes_scaled = true;
  bool kernel_per_format = false;  // Otherwise kGemm serves every k-major B.
  bool swaps_ab = false;           // Whether B takes the MMA's m side, and A its n side.
  bool in_pairs = false;           // Whether its swapped accumulators are in a PairLayout.
  bool quantizes_a = false;        // Whether its producers can quantise A as they load it.
  bool strips = false;             // Whether a work tile can be several tiles of columns wide.
  bool a_by_tma = false;           // Whether it gains from an A whose rows are in order.
  bool clusters = false;           // Whether its blocks can work in clusters of two.
  bool chains = false;             // Whether the second GEMM can overlap the end of the first.
  bool slabs = false;              // Whether it can go by slabs of columns; see slabs.h.
  CostRates rates{};               // Of a kernel for one chip. rates.h has the portable ones'.

  constexpr bool warp_specialized() const { return producer_threads > 0; }

  // Whether a 16-bit GEMM can also store what its activation takes. The others write that in
  // float32, which this key cannot, and leave the activation to a launch of its own.
  constexpr bool saves_z() const { return key == kHopperWide; }

  // Whether it needs no sort for up to kFewRoutes.
  constexpr bool groups_routes() const { return warp_specialized() && tile.rows <= 16; }

  constexpr int32_t row_step() const { return partial_rows > 0 ? partial_rows : tile.rows; }
  constexpr int32_t tile_columns(const GemmDesc& desc) const {
    return tile.b_rows / desc.b_rows_per_column();
  }
  constexpr int32_t column_tiles(const GemmDesc& desc) const {
    return ceil_div(desc.n, tile_columns(desc));
  }
  constexpr int32_t waves() const {
    return tile.rows / wave_tile.rows * (tile.b_rows / wave_tile.b_rows);
  }
  constexpr int32_t stage_scales() const {
    const int32_t slices = chip == Chip::kAny && takes_scaled ? kScaleSlices : 1;
    return tile.rows + tile.b_rows / kBRowsPerScale * slices;
  }

  // A chip that loads through registers keeps B there, if no two waves share a B row. Every
  // chip does so with a packed B in a portable kernel.
  constexpr bool stages_b(Abilities abilities) const {
    return !packed && (abilities.async_copies || wave_tile.rows < tile.rows);
  }
  constexpr int32_t staged_rows(Abilities abilities) const {
    return tile.rows + (stages_b(abilities) ? tile.b_rows : 0);
  }

  // With swaps_ab alone: of a row of accumulators in shared memory, padded against bank conflicts.
  constexpr int32_t acc_pitch() const { return tile.b_rows + 8; }

  // What a pass of the portable epilogue puts where the stages were: 16 rows from each wave.
  constexpr int32_t pass_bytes() const {
    return tile.rows / wave_tile.rows * 16 * tile.b_rows * int32_t{sizeof(float)};
  }

  constexpr Stage stage_for(const GemmDesc& desc, const Format& d, bool saves) const {
    const Format& b = desc.b.format;
    const bool plain = kernel_per_format && desc.is_plain_swiglu();
    if (saves && desc.transposed) return kGemmSavingTransposed;
    if (saves) return plain ? kGemmSavingSwiglu : kGemmSaving;
    if (desc.transposed)
      return plain && desc.gate == Gate::kNone ? kGemmTransposedPlain : kGemmTransposed;
    for (int32_t i = 0; key == kHopperPackedWide && i < std::ssize(kUsualWidenings); ++i) {
      if (kUsualWidenings[i] == Widening{desc.packing.format, desc.packing.groups(), b.dtype})
        return static_cast<Stage>(kPackedUsual + i);
    }
    if (packed || in_pairs) return b.dtype == DType::kFloat16 ? kGemmFp16 : kGemmBf16;
    if (!kernel_per_format) return kGemm;
    if (!b.scaled()) return desc.is_plain_swiglu() ? kGemmSwiglu : kGemm;
    if (b.dtype == DType::kInt8) return d.scaled() ? kFirstInt8 : kSecondInt8;
    if (!d.scaled()) return desc.is_plain_swiglu() ? kSecondFp8Plain : kSecondFp8;
    return desc.is_plain_swiglu() ? kFirstFp8Swiglu : kFirstFp8;
  }

  // Every mainloop multiplies operands of one dtype, and applies at most one scale of A to a
  // k-block. Only the portable ones apply more than one of B.
  constexpr bool takes(const GemmDesc& desc) const {
    const Format& a = desc.a;
    const Format& b = desc.b.format;
    if (packed != desc.packing.packed()) return false;
    if (key == kHopperNarrow && desc.transposed && desc.gate == Gate::kHalves) return false;
    if (key == kHopperTall && (desc.transposed || desc.shuffled || desc.n % 32 != 0)) return false;
    if (a.dtype != b.dtype || a.bits != b.bits || a.scaled() != b.scaled()) return false;
    if (!b.scaled()) return b.bits == 16;
    if (!takes_scaled || b.bits != 8) return false;
    if (a.scale_block != kScaledByRow && a.scale_block != kScaledByGroup) return false;
    if (b.scale_block == kScaledByRow || b.scale_block == kScaledByBlock) return true;
    const auto is_side = [](int32_t side) { return side == 32 || side == 64 || side == 128; };
    return chip == Chip::kAny && b.dtype != DType::kInt8 && is_side(b.scale_block.rows) &&
           is_side(b.scale_block.columns);
  }
};

// Round figures that put the keys in their measured order on an H100. So are the packed keys' own.
inline constexpr CostRates kWgmmaRates{.multiply_adds = 4096, .fragment_bytes = 0};

// clang-format off
inline constexpr Config kConfigs[] = {
    {.key = kNarrow, .chip = Chip::kAny, .tile = {16, 64}, .wave_tile = {16, 16}, .max_stages = 6,
     .register_stages = 4, .blocks_per_core = 16, .min_blocks = 3},

    {.key = kMedium, .chip = Chip::kAny, .tile = {64, 256}, .wave_tile = {64, 32}, .max_stages = 4,
     .register_stages = 2, .blocks_per_core = 16},

    // Scaling needs a second set of accumulators, for which this tile leaves no registers.
    {.key = kWide, .chip = Chip::kAny, .tile = {128, 256}, .wave_tile = {64, 64}, .max_stages = 4,
     .blocks_per_core = 16, .takes_scaled = false},

    // Registers for a fourth block let the next launch start beside three of these (PDL).
    {.key = kHopperNarrow, .chip = Chip::kSm90, .tile = {16, 64}, .wave_tile = {16, 16},
     .max_stages = 6, .stage_k_blocks = 2, .producer_threads = 128, .blocks_per_core = 3,
     .min_blocks = 4, .swaps_ab = true, .quantizes_a = true, .strips = true, .chains = true,
     .rates = kWgmmaRates},

    {.key = kHopperWide, .chip = Chip::kSm90, .tile = {128, 256}, .wave_tile = {16, 256},
     .max_stages = 4, .producer_threads = 128, .blocks_per_core = 1, .kernel_per_format = true,
     .a_by_tma = true, .clusters = true, .chains = true, .slabs = true,
     .rates = {4096, 0, 0, 2000}},

    {.key = kPackedNarrow, .chip = Chip::kAny, .tile = {16, 128}, .wave_tile = {16, kPanelRows},
     .max_stages = 2, .register_stages = 4, .blocks_per_core = 16, .min_blocks = 2, .packed = true,
     .takes_scaled = false},

    // Weights are widened once for all of a tile's rows, so a wave takes them all. 128 would spill.
    {.key = kPackedWide, .chip = Chip::kAny, .tile = {96, 256}, .wave_tile = {96, kPanelRows},
     .partial_rows = 32, .max_stages = 2, .blocks_per_core = 16, .packed = true,
     .takes_scaled = false},

    {.key = kHopperPackedNarrow, .chip = Chip::kSm90, .tile = {8, 64}, .wave_tile = {8, 16},
     .max_stages = 8, .stage_k_blocks = 4, .producer_threads = 128, .blocks_per_core = 4,
     .min_blocks = 4, .packed = true, .swaps_ab = true, .in_pairs = true, .chains = true,
     .rates = {2200, 0, 25}},

    // Its producers issue half as much for a weight. The key above spreads small work more evenly.
    {.key = kHopperPackedThin, .chip = Chip::kSm90, .tile = {8, 128}, .wave_tile = {8, 16},
     .max_stages = 3, .stage_k_blocks = 4, .producer_threads = 128, .blocks_per_core = 2,
     .min_blocks = 2, .packed = true, .swaps_ab = true, .in_pairs = true, .chains = true,
     .rates = {2200, 0, 29}},

    // The consumers pause at the end of each stage. With few rows there is room for long ones.
    {.key = kHopperPackedShort, .chip = Chip::kSm90, .tile = {32, 128}, .wave_tile = {32, 16},
     .partial_rows = 8, .max_stages = 4, .stage_k_blocks = 4, .producer_threads = 128,
     .blocks_per_core = 2, .min_blocks = 2, .packed = true,
     .swaps_ab = true, .in_pairs = true, .chains = true, .rates = {2200, 0, 28}},

    {.key = kHopperPackedMedium, .chip = Chip::kSm90, .tile = {80, 128}, .wave_tile = {80, 16},
     .partial_rows = 8, .max_stages = 4, .stage_k_blocks = 2, .producer_threads = 128,
     .blocks_per_core = 2, .min_blocks = 2, .packed = true,
     .swaps_ab = true, .in_pairs = true, .chains = true, .rates = {2200, 0, 27}},

    {.key = kHopperPackedWide, .chip = Chip::kSm90, .tile = {160, 256}, .wave_tile = {160, 32},
     .partial_rows = 8, .max_stages = 7, .producer_threads = 128, .blocks_per_core = 1,
     .packed = true, .swaps_ab = true, .in_pairs = true, .chains = true, .rates = {2900, 0, 19}},

    // A transposed B is read in runs as long as the tile has B rows, and memory wants long runs.
    {.key = kHopperNarrowTransposed, .chip = Chip::kSm90, .tile = {16, 128}, .wave_tile = {16, 32},
     .max_stages = 8, .producer_threads = 128, .blocks_per_core = 3, .min_blocks = 4,
     .takes_scaled = false, .swaps_ab = true, .chains = true, .rates = kWgmmaRates},

    {.key = kHopperTall, .chip = Chip::kSm90, .tile = {160, 256}, .wave_tile = {160, 32},
     .partial_rows = 8, .max_stages = 4, .producer_threads = 128, .blocks_per_core = 1,
     .takes_scaled = false, .swaps_ab = true, .in_pairs = true, .a_by_tma = true, .clusters = true,
     .chains = true, .slabs = true, .rates = {4096, 0, 0, 1900, 56}},
};
// clang-format on

// In a kernel, use it in constant expressions only: the table is in host memory.
constexpr const Config& config_of(int32_t key) {
  const Config* config = kConfigs;
  while (config->key != key) ++config;
  return *config;
}

}  // namespace tilemoe::gemm
