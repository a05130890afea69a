#include "tiling/gemm/slabs.h"

#include <algorithm>

#include "tiling/gemm/rates.h"

namespace tilemoe::gemm {
namespace {

constexpr int64_t kYItemsize = 2;

int64_t y_bytes(const Workload& workload) {
  return workload.expected_routes * workload.gemms.back().n * kYItemsize;
}

// A sum that lags lets y spill, so its share of the cores grows with y's size beside B's.
// A GEMM that waits for memory can spare more, unless its tiles are so short that their latency
// bounds it. One that waits for its products can spare little.
double sum_share(const Config& config, const Workload& workload, const Platform& platform) {
  constexpr double kLeast = 1.0 / 16;
  constexpr double kMost = 0.3;
  const GemmDesc& desc = workload.gemms.back();
  const double rows = static_cast<double>(workload.expected_routes) / workload.experts;
  if (rows > config.tile.rows) return kLeast;
  const double spare = platform.wide_memory ? 0.125 : 0.25;
  return std::clamp(1.2 * rows / desc.k, k_blocks_in(desc.b_row_bytes()) > 2 ? spare : kLeast,
                    kMost);
}

}  // namespace

// A small y stays in L2 as it is. Beside the stream of weights, a third of L2 holds what is used
// again. That must do for h and a slab, and for two slabs.
Slabs slabs_for(const Config& config, const Workload& workload, const Platform& platform) {
  if (!config.slabs || !workload.allows_slabs) return {};
  const GemmDesc& desc = workload.gemms.back();
  const int32_t count = config.column_tiles(desc);
  const int64_t l2 = rates_of(platform).l2_capacity;
  const int64_t slab = workload.expected_routes * config.tile.b_rows * kYItemsize;
  const int64_t h = workload.expected_routes * desc.a.bytes_of(desc.k);
  const bool pays = y_bytes(workload) > l2 / 4 && slab + std::max(slab, h) <= l2 / 3;
  if (!pays || count < 2 || gains_from_clusters(config, desc, workload)) return {};
  return {count, static_cast<int32_t>(sum_share(config, workload, platform) * platform.cores)};
}

// The narrow keys have little else in L2, and so keep a larger y there.
int64_t bytes_saved_by_slabs(const Config& config, const Workload& workload,
                             const Platform& platform) {
  const bool spills = y_bytes(workload) > rates_of(platform).l2_capacity * 3 / 4;
  return spills && slabs_for(config, workload, platform) ? 2 * y_bytes(workload) : 0;
}

// That costs a small sum some time, and most of a large y has been written back already.
bool gains_from_discards(const Workload& workload, const Platform& platform) {
  const int64_t l2 = rates_of(platform).l2_capacity;
  return y_bytes(workload) > l2 / 8 && y_bytes(workload) < l2 * 3 / 2;
}

}  // namespace tilemoe::gemm
