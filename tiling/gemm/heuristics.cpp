#include "tiling/gemm/heuristics.h"

#include <algorithm>
#include <cmath>

#include "tiling/error.h"
#include "tiling/gemm/rates.h"
#include "tiling/gemm/slabs.h"

namespace tilemoe::gemm {
namespace {

SharedMemory with_stages(const Config& config, const Platform& platform, int32_t stages,
                         bool transposed = false) {
  const auto [rows, b_rows] = config.tile;
  const bool specialized = config.warp_specialized();
  const bool realigns = config.packed && !platform.abilities().unaligned_loads;
  const int32_t slots = specialized ? kTileSlots : 1;
  Arena shared(16);
  const int32_t staged_rows = transposed ? rows + b_rows : config.staged_rows(platform.abilities());
  const int32_t k_blocks = stages * config.stage_k_blocks;
  const int32_t staged = k_blocks * staged_rows * kKBlockBytes;
  shared.add<std::byte>(specialized ? staged + kStageAlignment + 2 * kTensorMapBytes
                                    : std::max(staged, config.pass_bytes()));
  const SharedLayout layout{
      .stages = stages,
      .scales = shared.add<float>(k_blocks * config.stage_scales()),
      .sources = shared.add<const std::byte*>(specialized ? rows : rows + b_rows),
      .rows = shared.add<OutputRow>(slots * rows),
      .factors = shared.add<float>(config.in_pairs ? 0 : slots * b_rows),
      .biases = shared.add<float>(slots * b_rows),
      .smooth = shared.add<float>(config.in_pairs ? 0 : slots * b_rows),
      .work = shared.add<WorkTile>(specialized ? slots : 0),
      .acc = shared.add<float>(
          config.swaps_ab && !config.in_pairs ? slots * rows * config.acc_pitch() : 0),
      .drawn = shared.add<int32_t>(specialized ? 1 : 0),
      .barriers = shared.add<uint64_t>(specialized ? kTileBarriers + 2 * stages : 0),
      .realigned = shared.add<std::byte>(realigns ? config.waves() * kLargestRecordBytes : 0),
  };
  return {layout, shared.size()};
}

SharedMemory with_panels(const Config& config, const Packing& packing, int32_t stages) {
  const auto [rows, b_rows] = config.tile;
  const int32_t pitch = config.stage_k_blocks * packing.record_bytes() + kTrailerBytes;
  Arena shared(16);
  shared.add<std::byte>(stages * config.stage_k_blocks * rows * kKBlockBytes + kStageAlignment);
  const SharedLayout layout{
      .stages = stages,
      .sources = shared.add<const std::byte*>(rows),
      .rows = shared.add<OutputRow>(kTileSlots * rows),
      .biases = shared.add<float>(kTileSlots * b_rows),
      .work = shared.add<WorkTile>(kTileSlots),
      .barriers = shared.add<uint64_t>(kTileBarriers + 2 * stages),
      .panels = shared.add<std::byte>(stages * b_rows / kPanelRows * pitch),
      .panel_pitch = pitch,
  };
  return {layout, shared.size()};
}

int32_t max_stages(const Config& config, int32_t resident_blocks) {
  return config.max_stages * (5 - resident_blocks) / 4;
}

// How much longer memory takes for a transposed B, which a tile reads in short runs. Each run costs
// some bytes' time, and the more the further apart they lie.
double run_penalty(const Config& config, const GemmDesc& desc) {
  if (!desc.transposed) return 1;
  const Format& b = desc.b.format;
  const double lost_bytes = 4 + b.bytes_of(desc.n * desc.b_rows_per_column()) / 2048.0;
  return 1 + lost_bytes / b.bytes_of(config.tile.b_rows / (desc.gate == Gate::kHalves ? 2 : 1));
}

// One GEMM's time in clocks: that of the memory which all cores share, or that of the busiest core,
// whichever is longer.
double cost(const Config& config, const GemmDesc& desc, const Workload& workload,
            const Platform& platform) {
  constexpr double kOverheadKBlocks = 3;  // Filling the pipeline, and the epilogue.
  constexpr double kRolled = 30;  // With its general epilogue, the tall key needs a long k to win.
  constexpr double kRereading = 0.2;  // What B costs for a further row tile, beside the first.
  constexpr double kTail = 0.1;       // Of a work tile, for which memory idles at the end.
  constexpr double kAlone = 1.25;
  const int32_t tile_rows = gemm::tile_rows(config, workload);
  const int32_t tile_b_rows = config.tile.b_rows;
  const int64_t routes = workload.expected_routes;
  const int64_t b_rows = int64_t{desc.n} * desc.b_rows_per_column() * desc.splits();
  if (routes == 0 || b_rows == 0) return 0;

  // Routes fall at random, so some experts get none and the others a varying number.
  const auto experts = static_cast<double>(workload.experts);
  const double active = experts * (1 - std::pow(1 - 1 / experts, routes));
  const double mean = routes / active;
  const double spread = workload.experts > 1 ? std::sqrt(std::max(mean - 1, 0.0)) : 0;
  const double row_tiles =
      active * (std::ceil((mean - spread) / tile_rows) + std::ceil((mean + spread) / tile_rows)) /
      2;
  const double tiles_a_core = std::ceil(row_tiles * ceil_div(b_rows, tile_b_rows) / workload.cores);

  const ChipRates chip = rates_of(platform);
  const CostRates& rates = config.chip == Chip::kAny ? chip.portable : config.rates;
  const double rows = round_up(std::llround(routes / row_tiles + 0.5), config.row_step());
  const double used_rows = std::min<double>(rows, tile_rows);
  const double b_bytes =
      config.packed ? desc.packing.record_bytes() / double{kPanelRows} : kKBlockBytes;
  // Of a router's few B rows, the tall key neither loads nor multiplies more than there are.
  const bool tall = config.key == kHopperTall;
  const double used_b_rows = tall ? std::min<int64_t>(b_rows, tile_b_rows) : tile_b_rows;
  double k_block = std::max(used_rows * used_b_rows * (kKBlockBytes / 2.0) / rates.multiply_adds,
                            (used_rows * kKBlockBytes + used_b_rows * b_bytes) /
                                (rates.l2_bytes > 0 ? rates.l2_bytes : chip.l2_bytes));
  const double overhead = kOverheadKBlocks + (tall && !desc.has_usual_activation() ? kRolled : 0);
  if (config.packed) k_block += tile_b_rows * kRecordColumns / rates.widened;
  // These blocks count on others beside them to fill their pauses.
  if (config.packed && config.warp_specialized() && config.blocks_per_core > 1 && tiles_a_core == 1)
    k_block *= kAlone;
  if (rates.fragment_bytes > 0) {
    const double wave_rows =
        config.packed ? used_rows : config.wave_tile.rows + config.wave_tile.b_rows;
    k_block += config.waves() * wave_rows * kKBlockBytes / rates.fragment_bytes;
  }
  const double row_bytes = desc.b.format.bytes_of(desc.k / desc.splits());
  const double b_rows_a_core =
      (active + kRereading * (row_tiles - active)) * b_rows / platform.cores;
  return rates.ramp +
         std::max((b_rows_a_core * run_penalty(config, desc) + kTail * tile_b_rows) * row_bytes *
                      b_bytes / kKBlockBytes / chip.memory_bytes,
                  tiles_a_core * (std::ceil(row_bytes / kKBlockBytes) + overhead) * k_block);
}

// resident_blocks() for the key whose stages are larger. Its GEMMs all take the last one's choice.
int32_t resident_transposed(const Config& config, const Workload& workload, int64_t row_tiles,
                            const Platform& platform) {
  constexpr int32_t kLongKBlocks = 64;  // A third block would leave too few stages for these.
  int64_t tiles = 0;
  for (const GemmDesc& desc : workload.gemms)
    tiles = std::max(tiles, row_tiles * config.column_tiles(desc));
  const int64_t tiles_a_core = ceil_div(tiles, platform.cores);
  const int32_t k_blocks = k_blocks_in(workload.gemms.back().b_row_bytes());
  if (tiles_a_core <= 3 || k_blocks <= max_stages(config, 3))
    return k_blocks < kLongKBlocks ? 3 : 2;
  if (tiles_a_core == 4 || k_blocks <= max_stages(config, 2)) return 2;
  const bool few_and_long = tiles_a_core < 8 && k_blocks > config.max_stages;
  return platform.wide_memory && !few_and_long ? 2 : 1;
}

// The time that its weights take from memory, if no two routes share an expert.
double first_gemm_clocks(const Workload& workload, const Platform& platform) {
  const GemmDesc& first = workload.gemms.front();
  const double row_bytes = first.packing.packed() ? k_blocks_in(first.b_row_bytes()) *
                                                        first.packing.record_bytes() / kPanelRows
                                                  : first.b_row_bytes();
  const int64_t experts = std::min(workload.experts, workload.expected_routes);
  return row_bytes * first.b_rows() * experts / platform.cores / rates_of(platform).memory_bytes;
}

bool takes_all(const Config& config, const Workload& workload) {
  if (config.key == workload.lacked_key) return false;
  if (config.key == kHopperNarrowTransposed &&
      std::ranges::none_of(workload.gemms, &GemmDesc::transposed))
    return false;
  return std::ranges::all_of(workload.gemms,
                             [&](const GemmDesc& desc) { return config.takes(desc); });
}

[[noreturn]] void no_kernel_takes(const Workload& workload) {
  const auto text = [](const Format& format) {
    return concat(name(format.dtype), " of ", format.bits, " bits with scale blocks of ",
                  format.scale_block.rows, " × ", format.scale_block.columns);
  };
  fail(Status::kInvalidDefinition, "the GEMM has no such kernel for ",
       join(workload.gemms,
            [&](const GemmDesc& desc) { return text(desc.a) + " by " + text(desc.b.format); }));
}

}  // namespace

const Config& best_config(const Workload& workload, Chip chip, const Platform& platform) {
  const Config* best = nullptr;
  double least = 0;
  for (const Config& config : kConfigs) {
    if (config.chip != chip || !takes_all(config, workload)) continue;
    const bool fits =
        config.warp_specialized() || lay_out(config, platform).bytes <= platform.shared_bytes;
    double total = fits ? 0 : HUGE_VAL;
    for (const GemmDesc& desc : workload.gemms) total += cost(config, desc, workload, platform);
    total -= bytes_saved_by_slabs(config, workload, platform) /
             (platform.cores * rates_of(platform).memory_bytes);
    if (best == nullptr || total < least) {
      best = &config;
      least = total;
    }
  }
  if (best == nullptr) no_kernel_takes(workload);
  return *best;
}

void require_fit(const Config& config, const Workload& workload, const Platform& platform) {
  if (config.chip == Chip::kSm90 && !platform.runs_sm90())
    refuse("tiling key ", config.key, " is for Hopper (sm_90), which this device is not");
  if (!takes_all(config, workload)) no_kernel_takes(workload);
}

// A router has few columns, and so takes lower tiles than the tall key could, to fill the cores.
// Below kFewest rows, a tile's time is that of its weights.
int32_t tile_rows(const Config& config, const Workload& workload) {
  constexpr int64_t kFewest = 64;
  if (config.key != kHopperTall || workload.gemms.size() > 1) return config.tile.rows;
  const int32_t row_tiles = std::max(workload.cores / config.column_tiles(workload.gemms[0]), 1);
  const int64_t rows = round_up(ceil_div(workload.expected_routes, row_tiles), config.row_step());
  return static_cast<int32_t>(std::clamp<int64_t>(rows, kFewest, config.tile.rows));
}

SharedMemory lay_out(const Config& config, const Platform& platform, int32_t resident_blocks) {
  // Without asynchronous copies k-blocks wait in registers. A second stage then saves a barrier.
  if (const Abilities abilities = platform.abilities(); !abilities.async_copies) {
    const SharedMemory two = with_stages(config, platform, 2);
    const bool fits = two.bytes <= platform.shared_bytes;
    return fits || !config.stages_b(abilities) ? two : with_stages(config, platform, 1);
  }
  // A warp-specialised kernel is for one chip, and may be compiled for its count of stages.
  const int32_t most = max_stages(config, resident_blocks);
  const int32_t fewest = config.warp_specialized() ? most : 2;
  for (int32_t stages = most;; --stages) {
    const SharedMemory shared = with_stages(config, platform, stages);
    if (stages <= fewest || shared.bytes <= platform.shared_bytes) return shared;
  }
}

// Memory does best with no more in flight than it needs, so the blocks of a core share kCoreStages.
// But a launch that waits beside another gets room wherever blocks end first, and would crowd those
// cores. Its blocks take so many stages that no more than their share can be there.
SharedMemory lay_out_panels(const Config& config, const GemmDesc& desc, int64_t work_tiles,
                            bool waits, const Platform& platform) {
  constexpr int32_t kCoreStages = 8;
  constexpr int32_t kReservedBytes = 1024;  // By the driver, for each block.
  const auto blocks_that_fit = [&](int32_t stages) {
    return (platform.shared_bytes + kReservedBytes) /
           (with_panels(config, desc.packing, stages).bytes + kReservedBytes);
  };
  const auto resident = static_cast<int32_t>(
      std::clamp<int64_t>(ceil_div(work_tiles, platform.cores), 1, config.blocks_per_core));
  const int32_t whole_tile = ceil_div(k_blocks_in(desc.b_row_bytes()), config.stage_k_blocks);
  int32_t stages = std::clamp(kCoreStages / resident, 2, config.max_stages);
  if (waits) {
    while (stages < whole_tile && blocks_that_fit(stages) > resident) ++stages;
  }
  while (stages > 2 && blocks_that_fit(stages) < resident) --stages;
  return with_panels(config, desc.packing, stages);
}

SharedMemory lay_out_transposed(const Config& config, const Platform& platform) {
  const SharedMemory two = with_stages(config, platform, 2, true);
  return two.bytes <= platform.shared_bytes ? two : with_stages(config, platform, 1, true);
}

// Memory does best on few streams of B, each read far ahead, and so on one block a core, or two if
// it is wider. But if there are few tiles, all should start at once. And tiles of few k-blocks end
// so often that a block alone would leave memory idle.
int32_t resident_blocks(const Config& config, const Workload& workload, const GemmDesc& desc,
                        int64_t row_tiles, const Platform& platform) {
  if (config.key == kHopperNarrowTransposed)
    return resident_transposed(config, workload, row_tiles, platform);
  constexpr int32_t kLongKBlocks = 32;
  const auto tiles_a_core = [&](const GemmDesc& gemm) {
    return ceil_div(row_tiles * config.column_tiles(gemm), platform.cores);
  };
  const int32_t k_blocks = k_blocks_in(desc.b_row_bytes());
  const bool many = tiles_a_core(desc) >= 8;
  // After a first GEMM of few tiles, the second's blocks must be small to start beside its.
  int32_t blocks = std::min(tiles_a_core(desc), tiles_a_core(workload.gemms.front())) <= 3 ? 3 : 2;
  if (k_blocks >= kLongKBlocks || (many && k_blocks >= 12 && !desc.b.format.scaled()))
    blocks = platform.wide_memory && many ? 2 : 1;
  // With scales for several rows, a block alone takes longer for a k-block than memory does.
  const bool first = &desc == &workload.gemms.front();
  if (first && many && desc.b.format.scaled() && workload.expected_routes > workload.experts)
    blocks = k_blocks > kLongKBlocks ? 3 : 2;
  return std::min(blocks, config.blocks_per_core);
}

// A strip has about kKBlocks in all, or fewer if every work tile then still starts at once. Its
// tiles share one set of EpilogueParams, so those must have nothing for each B row.
int32_t strip_tiles(const Config& config, const GemmDesc& desc, int64_t row_tiles, int32_t blocks) {
  constexpr int32_t kKBlocks = 8;
  if (!config.strips || desc.has_terms_by_b_row()) return 1;
  const int32_t tiles = config.column_tiles(desc);
  const int32_t longest = ceil_div(kKBlocks, std::max(k_blocks_in(desc.b_row_bytes()), 1));
  int32_t strip = 1;
  while (strip < std::min(longest, tiles) && row_tiles * ceil_div(tiles, strip) > blocks) ++strip;
  return strip;
}

bool is_brief(const Workload& workload, const Platform& platform) {
  constexpr double kSetUpClocks = 6000;
  return !workload.gemms.front().packing.packed() && workload.expected_routes <= workload.experts &&
         first_gemm_clocks(workload, platform) < kSetUpClocks;
}

// It saves about 3 µs. But the GEMMs then neither draw their work tiles nor overlap, which costs a
// few percent.
bool gains_from_no_sort(const Config& config, const Workload& workload, const Platform& platform) {
  constexpr double kMostClocks = 75000;
  return config.groups_routes() && first_gemm_clocks(workload, platform) < kMostClocks;
}

// Only two row tiles of one expert share B. If just half the experts have two, it takes many turns
// to make up for the coarser work. And a cluster's blocks wait for each other between work tiles,
// which short ones do not repay.
bool gains_from_clusters(const Config& config, const GemmDesc& desc, const Workload& workload) {
  constexpr int32_t kFewestKBlocks = 16;
  constexpr int32_t kManyTurns = 3;
  const int64_t one_tile_each = workload.experts * config.tile.rows;
  const bool many =
      workload.experts * ceil_div(desc.b_rows(), config.tile.b_rows) >= kManyTurns * workload.cores;
  if (tile_rows(config, workload) < config.tile.rows) return false;  // All its tiles start at once.
  return config.clusters && k_blocks_in(desc.b_row_bytes()) >= kFewestKBlocks &&
         2 * workload.expected_routes >= (many ? 2 : 3) * one_tile_each;
}

// If each expert has about one row tile, B is read once: it comes from memory in long reads, and
// leaves L2 first, so that the last GEMM's A and D stay there if they fit.
//
// A stage of one k-block takes only half of such a read. The other half would leave before it is
// used, unless L2 has room to spare and no other stream fills it. On wider memory the wide tiles do
// better without long reads.
TmaParams tma_hints(const Config& config, const Workload& workload, const Platform& platform) {
  constexpr int64_t kL2Bytes = 40 << 20;
  constexpr int64_t kSpareL2Bytes = 12 << 20;
  if (workload.expected_routes > workload.experts * config.tile.rows) return {};
  const GemmDesc& last = workload.gemms.back();
  const int64_t bytes = workload.expected_routes * (last.a.bytes_of(last.k) + 2 * last.n);
  if (config.clusters && platform.wide_memory) return {.evict_first = bytes <= kL2Bytes};
  const bool crowded = config.clusters && workload.cores < platform.cores;
  const int64_t room = config.key == kHopperNarrow ? kL2Bytes : kSpareL2Bytes;
  return {.blank = platform.streaming_map, .evict_first = bytes <= room && !crowded};
}

}  // namespace tilemoe::gemm
