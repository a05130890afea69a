#include "tiling/gemm/slabs.h"

#include <algorithm>

#include "tiling/gemm/rates.h"

namespace tilemoe::gemm {
namespace {

constexpr int64_t kYItemsize = 2;

int64_t y_bytes(const Workload& workload) {
  return workload.expected_routes * workload.gemms.back().n * kYItemsize;
}

// A sum that lags lets y spill, so it gets what the GEMM can spare. That is a quarter of the cores
// if the GEMM waits for memory, and little if it waits for its products. Tiles of a very short k are
// bound by their own latency; there the sum's share follows its share of the bytes.
double sum_share(const Config& config, const Workload& workload) {
  constexpr double kLeast = 1.0 / 16;
  const GemmDesc& desc = workload.gemms.back();
  if (workload.expected_routes > workload.experts * config.tile.rows) return kLeast;
  if (k_blocks_in(desc.b_row_bytes()) > 2) return 0.25;
  const auto weight_bytes = static_cast<double>(workload.experts * desc.n * desc.b_row_bytes());
  return std::clamp(0.6 * static_cast<double>(y_bytes(workload)) / weight_bytes, kLeast, 0.3);
}

}  // namespace

// A small y stays in L2 as it is. Beside the stream of weights, a third of L2 holds what is used
// again. That must do for h and a slab, and for two slabs.
Slabs slabs_for(const Config& config, const Workload& workload, const Platform& platform) {
  const GemmDesc& desc = workload.gemms.back();
  const int32_t count = config.column_tiles(desc);
  const int64_t l2 = rates_of(platform).l2_capacity;
  const int64_t slab = workload.expected_routes * config.tile.b_rows * kYItemsize;
  const int64_t h = workload.expected_routes * desc.a.bytes_of(desc.k);
  const bool pays = y_bytes(workload) > l2 / 4 && slab + std::max(slab, h) <= l2 / 3;
  if (!config.slabs || !pays || count < 2 || gains_from_clusters(config, desc, workload)) return {};
  return {count, static_cast<int32_t>(sum_share(config, workload) * platform.cores)};
}

// That costs a small sum some time, and most of a large y has been written back already.
bool gains_from_discards(const Workload& workload, const Platform& platform) {
  const int64_t l2 = rates_of(platform).l2_capacity;
  return y_bytes(workload) > l2 / 8 && y_bytes(workload) < l2 * 3 / 2;
}

}  // namespace tilemoe::gemm
