#include "tiling/gemm/heuristics.h"

#include <algorithm>
#include <cmath>

namespace tilemoe::experts {
namespace {

// A block's shared memory with a ring of `stages`, and its size.
std::pair<SharedLayout, int64_t> with_stages(int32_t key, int32_t stages) {
  const Shape shape = shape_of(key);
  const bool hopper = key >= kHopperNarrow;
  const int32_t sets = hopper ? 2 : 1;
  Arena shared(16);
  shared.add<std::byte>(stages * shape.stage_bytes() + (hopper ? kStageAlignment + kMapBytes : 0));
  const SharedLayout layout{
      .stages = stages,
      .scales = shared.add<float>(stages * shape.stage_scales()),
      .sources = shared.add<const std::byte*>(shape.rows + shape.b_rows),
      .rows = shared.add<RowEntry>(sets * shape.rows),
      .factors = shared.add<float>(sets * shape.b_rows),
      .biases = shared.add<float>(sets * shape.b_rows),
      .smooth = shared.add<float>(sets * shape.b_rows),
      .items = shared.add<WorkTile>(hopper ? sets : 0),
      .acc = shared.add<float>(key == kHopperNarrow ? sets * shape.rows * shape.acc_pitch() : 0),
      .barriers = shared.add<uint64_t>(hopper ? 2 * stages + 8 : 0),
  };
  return {layout, shared.size()};
}

int32_t most_stages(int32_t key, int32_t sharing) {
  return shape_of(key).most_stages * (5 - sharing) / 4;
}

// One product, as far as its time depends on it.
struct Load {
  int64_t routes;
  int64_t experts;
  int64_t b_rows;
  int64_t k;
  int32_t itemsize;
};

// In clocks: the slower of the memory that all cores share, and of the busiest core. The rates, for
// each core and clock, are round figures that put the keys in their measured order on an H100.
double cost(int32_t key, const Load& load, const Platform& platform) {
  constexpr double kMemoryBytes = 13;
  constexpr double kCacheBytes = 40;
  constexpr double kSharedBytes = 128;
  constexpr double kStepsToStart = 3;  // Filling the ring, and writing the tile.
  constexpr double kRereading = 0.2;   // What weights cost for a further tile, beside the first.
  constexpr double kTail = 0.1;        // Of an item, for which memory idles at the end.
  const Shape shape = shape_of(key);
  const bool hopper = key >= kHopperNarrow;
  const double multiply_adds = hopper ? 4096 : 1024;  // In 16 bits.
  if (load.routes == 0 || load.b_rows == 0) return 0;

  // Routes fall at random, so some experts get none and the others a varying number.
  const auto experts = static_cast<double>(load.experts);
  const double active = experts * (1 - std::pow(1 - 1 / experts, load.routes));
  const double mean = load.routes / active;
  const double spread = load.experts > 1 ? std::sqrt(std::max(mean - 1, 0.0)) : 0;
  const double tiles =
      active * (std::ceil((mean - spread) / shape.rows) + std::ceil((mean + spread) / shape.rows)) /
      2;

  const double turns = std::ceil(tiles * ceil_div(load.b_rows, shape.b_rows) / platform.cores);
  const double fragment_bytes =
      hopper ? 0 : shape.waves() * (shape.wave_rows + shape.wave_b_rows) * kKBlockBytes;
  const double k_block = std::max(shape.rows * shape.b_rows * (kKBlockBytes / 2.0) / multiply_adds,
                                  shape.stage_bytes() / kCacheBytes) +
                         fragment_bytes / kSharedBytes;
  const double row_bytes = load.k * load.itemsize;
  const double rows_a_core =
      (active + kRereading * (tiles - active)) * load.b_rows / platform.cores;
  return std::max((rows_a_core + kTail * shape.b_rows) * row_bytes / kMemoryBytes,
                  turns * (std::ceil(row_bytes / kKBlockBytes) + kStepsToStart) * k_block);
}

}  // namespace

// With a wave of 64, the step after the one in use waits in registers.
std::pair<SharedLayout, int64_t> lay_out(int32_t key, const Platform& platform, int32_t sharing) {
  if (platform.wave == 64) return with_stages(key, 1);
  int32_t stages = most_stages(key, sharing);
  while (key < kHopperNarrow && stages > 2 &&
         with_stages(key, stages).second > platform.shared_bytes)
    --stages;
  return with_stages(key, stages);
}

// Memory does best on few rows, each read far ahead. But few items should all start at once, or in
// two even turns. And short items end so often that a block alone would leave memory idle.
int32_t narrow_blocks_a_core(int64_t items, int32_t k_blocks, const Platform& platform) {
  const int64_t turns = ceil_div(items, platform.cores);
  if (turns <= 3 || k_blocks <= most_stages(kHopperNarrow, 3)) return 3;
  return turns == 4 || k_blocks <= most_stages(kHopperNarrow, 2) ? 2 : 1;
}

// The twin at a wave of 32 models Hopper's instructions.
void require_hopper(const Platform& platform, int32_t key) {
  const bool twin = platform.vendor == Vendor::kCpu;
  if (twin ? platform.wave != 32 : platform.vendor != Vendor::kCuda || platform.arch != 90)
    refuse("tiling key ", key, " is for Hopper (sm_90), which this device is not");
}

// In 8 bits Hopper's keys round otherwise than the portable ones. So that a row's bits do not
// depend on the batch, only the weights decide between the two kinds.
int32_t best_key(const Problem& problem, int64_t routes, const Platform& platform) {
  const int32_t itemsize = problem.first.weights.itemsize;
  const auto cost_of = [&](int32_t key) {
    if (lay_out(key, platform).second > platform.shared_bytes) return HUGE_VAL;
    double total = 0;
    for (const GemmDesc* desc : {&problem.first, &problem.second}) {
      const Load load{routes, problem.experts,
                      int64_t{desc->columns} * desc->parts() * desc->splits(),
                      desc->k / desc->splits(), itemsize};
      total += cost(key, load, platform);
    }
    return total;
  };
  const bool hopper = problem.fits_hopper && platform.arch_kernels;
  const int32_t last = hopper ? kHopperWide : itemsize == 1 ? kMedium : kWide;
  int32_t best = hopper ? kHopperNarrow : kNarrow;
  for (int32_t key = best + 1; key <= last; ++key) {
    if (cost_of(key) < cost_of(best)) best = key;
  }
  return best;
}

}  // namespace tilemoe::experts
